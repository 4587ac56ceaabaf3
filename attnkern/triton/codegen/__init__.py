"""Writes jit functions from the Programs of a call's mods."""
