"""What every backend must agree on, defined in PyTorch."""
