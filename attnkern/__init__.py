"""Attention kernels in Triton, Gluon and FlexAttention behind one function."""

from attnkern import compat
from attnkern.api.attention import attention, explain, variants, varlen_attention
from attnkern.api.invariance import set_invariant
from attnkern.api.kvcache import kvcache_attention, write_cache
from attnkern.api.merge import merge_attention
from attnkern.backend import Unsupported
from attnkern.dispatch import forward_ops
from attnkern.dispatch.call_log import record

__all__ = [
    "Unsupported",
    "attention",
    "compat",
    "explain",
    "forward_ops",
    "kvcache_attention",
    "merge_attention",
    "record",
    "set_invariant",
    "variants",
    "varlen_attention",
    "write_cache",
]
