"""The host's side of every kernel: the card, launches, and tensors and options as arguments."""
