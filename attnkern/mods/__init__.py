"""Mask and score functions as data: traced from callables, differentiated, and evaluated in PyTorch."""
