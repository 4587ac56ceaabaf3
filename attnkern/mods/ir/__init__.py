"""The two forms of a mod: the tape of what it called, and the Program that kernels are written from."""
