"""The cases of ring attention, and how one rank runs its shard of them."""

from dataclasses import replace

import torch
import torch.distributed as dist

from attnkern.distributed import ring_attention, shard
from tests.support.training import Result, Step, backward

# 48 tokens can be cut for 1, 2, 3 and 4 ranks.
PLAIN = Step(48, 48, batch=2, heads=4, kv_heads=2, dim=16, dim_v=8, dtype=torch.float32)
CAUSAL = replace(PLAIN, causal=True)
TERMS = {"scale": 0.3, "softcap": 4.0, "sinks": True, "d_lse": True}
EVERY_TERM = replace(CAUSAL, **TERMS)
KERNEL = Step(48, 48, heads=2, kv_heads=1, causal=True)


def own_shard(call, group, layout="zigzag"):
    """This rank's shard of a call, as leaves."""
    place = (dist.get_rank(group), dist.get_world_size(group))
    d_lse = None if call.d_lse is None else shard(call.d_lse, *place, dim=2, layout=layout)
    return call.with_each(lambda tensor: shard(tensor, *place, layout=layout))._replace(d_lse=d_lse).with_leaves()


def attend(group, call, **options):
    return ring_attention(call.q, call.k, call.v, group=group, return_lse=True, **call.options, **options)


def train(group, case, layout="zigzag", variant=None):
    call = own_shard(case.call(), group, layout)
    return backward(Result(*attend(group, call, layout=layout, variant=variant)), call)
