"""Mods in the kernels: their jit functions, their block lists, and gradients for their tensors."""
