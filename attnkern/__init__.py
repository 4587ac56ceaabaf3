"""Attention kernels in Triton, Gluon and FlexAttention behind one function."""

from attnkern.api import attention, explain, variants, varlen_attention
from attnkern.backend import Unsupported
from attnkern.kvcache import kvcache_attention
from attnkern.merge import merge_attention

__all__ = [
    "Unsupported",
    "attention",
    "explain",
    "kvcache_attention",
    "merge_attention",
    "variants",
    "varlen_attention",
]
