"""Attention through `torch.nn.attention.flex_attention`, eager and compiled."""
