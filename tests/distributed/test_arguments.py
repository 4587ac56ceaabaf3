"""What `attnkern.distributed` refuses. This process has no group, so none of these calls got as far as a transfer."""

import inspect

import pytest
import torch
import torch.distributed as dist

import attnkern
from attnkern import Unsupported
from attnkern.distributed import ring_attention, shard, unshard

X = torch.zeros(1, 6, 2, 8)
OTHER_OPTIONS = [
    name
    for name in inspect.signature(attnkern.attention).parameters
    if name not in inspect.signature(ring_attention).parameters
]


@pytest.mark.parametrize("name", OTHER_OPTIONS)
def test_every_other_option_of_attention_is_refused_by_name(name):
    with pytest.raises(Unsupported, match=f"does not take {name}$"):
        ring_attention(X, X, X, **{name: 0.5})


def test_other_options_may_be_passed_on_with_their_defaults():
    defaults = {name: inspect.signature(attnkern.attention).parameters[name].default for name in OTHER_OPTIONS}
    with pytest.raises(ValueError, match="init_process_group"):
        ring_attention(X, X, X, **defaults)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
        ({"layout": "striped"}, ValueError, "layout is 'striped'"),
        ({"q": X[0]}, ValueError, "q has shape"),
        ({"window": (-1, 0)}, ValueError, "window is"),
        ({"sinks": torch.zeros(3)}, ValueError, "sinks has shape"),
        ({"q": X[:, :4], "causal": True}, ValueError, "k has 6 tokens; expected 4"),
        ({"q": X[:, :4], "window": (1, None)}, ValueError, "k has 6 tokens; expected 4"),
        (dict.fromkeys("qkv", X[:, :5]) | {"causal": True}, ValueError, "q has 5 tokens; expected an even number"),
        (dict.fromkeys("qkv", X.double()), Unsupported, "q has dtype torch.float64"),
        (dict.fromkeys("kv", X.to(torch.float8_e4m3fn)), Unsupported, "k has dtype torch.float8_e4m3fn"),
        ({"group": [0, 1]}, TypeError, "group is a list"),
        ({"group": dist.GroupMember.NON_GROUP_MEMBER}, ValueError, "group does not have this rank"),
    ],
)
def test_bad_arguments_of_ring_attention_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ring_attention(**dict.fromkeys("qkv", X) | arguments)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: shard([1, 2], 0, 1), TypeError, "tensor is a list"),
        (lambda: shard(X, 0, 2), ValueError, "6 tokens along dim 1; expected a multiple of 4"),
        (lambda: shard(X, 0, 4, layout="contiguous"), ValueError, "expected a multiple of 4"),
        (lambda: shard(X, 3, 3), ValueError, "rank is 3; expected 0 to 2"),
        (lambda: shard(X, -1, 3), ValueError, "rank is -1"),
        (lambda: shard(X, 0.0, 3), TypeError, "rank is 0.0"),
        (lambda: shard(X, 0, 0), ValueError, "world_size is 0"),
        (lambda: shard(X, 0, 1, dim=4), ValueError, "dim is 4"),
        (lambda: shard(X, 0, 1, layout=None), ValueError, "layout is None"),
        (lambda: unshard(X), TypeError, "shards is a Tensor"),
        (lambda: unshard([]), ValueError, "shards is empty"),
        (lambda: unshard([X, None]), TypeError, r"shards\[1\] is a NoneType"),
        (lambda: unshard([X, X[:, :4]]), ValueError, r"shards\[1\] has shape \(1, 4, 2, 8\)"),
        (lambda: unshard([X[:, :5]]), ValueError, "5 tokens along dim 1; expected a multiple of 2"),
    ],
)
def test_bad_arguments_of_the_helpers_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
