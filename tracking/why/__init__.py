"""`nox -s why`: what differs between the kernels of two commits or environments."""
