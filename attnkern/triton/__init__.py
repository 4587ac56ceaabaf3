"""The variants that are written in Triton and Gluon."""
