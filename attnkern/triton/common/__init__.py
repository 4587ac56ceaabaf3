"""Jit functions that every kernel shares. They take index vectors as arguments, so Gluon can call them too."""
