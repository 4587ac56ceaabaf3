"""Attention over a sequence that is spread across the ranks of a process group."""

from attnkern.distributed.api import ring_attention
from attnkern.distributed.layout import shard, unshard

__all__ = ["ring_attention", "shard", "unshard"]
