"""What the adapters for FlashAttention-2 and -3 share."""
