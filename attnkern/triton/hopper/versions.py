"""Gluon is experimental and renames things. Every difference between Triton versions is settled here."""

from triton.experimental.gluon.language.nvidia.hopper import tma

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
