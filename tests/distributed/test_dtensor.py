"""DTensors on several processes, against one process in float64."""

import copy
import functools
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention.flex_attention import create_block_mask

import attnkern
from attnkern.compat.sdpa import scaled_dot_product_attention
from tests.support import plain
from tests.support.plain import assert_as_float64

# gloo has every collective only for CPU tensors, where only the interpreter runs a kernel.
VARIANT = "torch" if torch.cuda.is_available() else "triton"


def draw(*shapes):
    return [x.cpu() for x in plain.draw(*shapes)]


@functools.cache
def _mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def _whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


class _Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.q, self.k, self.v, self.out = (nn.Linear(*each) for each in ((8, 64), (8, 32), (8, 32), (64, 8)))

    def forward(self, x):
        q, k, v = (project(x).unflatten(2, (-1, 16)) for project in (self.q, self.k, self.v))
        return self.out(self.attend(q, k, v).flatten(2))


def _by_sdpa(q, k, v):
    by_head = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    return scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)


def _tensor_parallel_layer(_, is_adapter, is_compiled):
    torch.manual_seed(0)
    layer = _Layer(_by_sdpa if is_adapter else partial(attnkern.attention, causal=True, variant=VARIANT))
    single = copy.deepcopy(layer).double()
    single.attend = partial(plain.attention, causal=True)
    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"} | {"out": RowwiseParallel()}
    parallelize_module(layer, _mesh()["tensor"], plan)

    def step(module, run, x):
        out = run(x.requires_grad_())
        out.sin().sum().backward()
        return out + 0, x.grad, *(_whole(parameter.grad) for parameter in module.parameters())

    (x,) = draw((2, 9, 8))
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer
    assert_as_float64(step(layer, run, x.clone()), step(single, single, x.double()))


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("is_adapter", [False, True], ids=["attention", "sdpa"])
def test_a_tensor_parallel_layer_on_two_processes_matches_one(ranks, is_adapter, is_compiled):
    ranks.call(4, _tensor_parallel_layer, is_adapter, is_compiled)


def _with_everything(q, k, v, sinks, bias, table, **options):
    torch.manual_seed(0)
    blocks = create_block_mask(lambda b, h, i, j: j <= i + h + b, 2, 4, 6, 9, "cpu", BLOCK_SIZE=2)
    options |= {"sinks": sinks, "bias": bias, "block_mask": blocks, "dropout_p": 0.25, "return_lse": True}
    options |= {"score_mod": lambda s, b, h, i, j: s * table[b, h], "return_max_scores": True}
    out, lse, max_scores = map(_whole, attnkern.attention(q, k, v, **options))
    return out + (lse - max_scores / 2).transpose(1, 2)[..., None]


def _every_option(_, placements):
    def sharded(q, k, v, sinks, *shared):
        whole = partial(DTensor.from_local, device_mesh=_mesh(), placements=[Replicate()] * 2)
        q, k, v = (whole(x).redistribute(placements=placements) for x in (q, k, v))
        return _with_everything(q, k, v, whole(sinks), *shared, variant=VARIANT)

    def step(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in tensors]
        return (out := function(*leaves)), *torch.autograd.grad(out.sin().mean(3).sum(), leaves)

    tensors = draw((2, 6, 4, 16), (2, 9, 2, 16), (2, 9, 2, 16), (4,), (4, 6, 9), (2, 4))
    assert_as_float64(step(sharded, torch.float32), step(_with_everything, torch.float64))


@pytest.mark.parametrize(
    "placements", [(Shard(0), Shard(2)), (Shard(1), Shard(0)), (Shard(0), Shard(0))], ids=["both", "tokens", "uneven"]
)
def test_options_keep_their_meaning_and_their_gradients(ranks, placements):
    ranks.call(4, _every_option, placements)


def _chosen_keys(_):
    q, k = draw((2, 3, 4, 16), (2, 9, 2, 16))
    indices = torch.rand(2, 3, 2, 9, generator=torch.Generator().manual_seed(0)).argsort()[..., :4]
    sharded = [distribute_tensor(x, _mesh(), [Shard(0), Shard(2)]) for x in (q, k, k)]
    for lists in (indices, indices[:, :, :1]):
        expected = attnkern.attention(q.double(), k.double(), k.double(), key_indices=lists)
        assert_as_float64(attnkern.attention(*sharded, key_indices=lists).full_tensor(), expected)


def test_each_rank_gets_the_chosen_keys_of_its_own_queries(ranks):
    ranks.call(4, _chosen_keys)


def _chosen_blocks(_, rows):
    q, k = draw((2, 3, 4, 16), (2, 130, 2, 16))
    indices = torch.arange(4).view(2, 1, 2, 1).expand(-1, -(-3 // rows), -1, -1) % 3
    sharded = [distribute_tensor(x, _mesh(), [Shard(0), Shard(2)]) for x in (q, k, k, indices)]
    expected = attnkern.attention(q.double(), k.double(), k.double(), block_indices=indices, block_size=(rows, 64))
    for given in (indices, sharded[3]):
        out = attnkern.attention(*sharded[:3], block_indices=given, block_size=(rows, 64))
        assert_as_float64(out.full_tensor(), expected)
    with pytest.raises(ValueError, match="block_indices repeats"):
        attnkern.attention(*sharded[:3], block_indices=indices.repeat(1, 1, 1, 2), block_size=(rows, 64))


@pytest.mark.parametrize("rows", [1, 64])
def test_each_rank_takes_its_own_blocks(ranks, rows):
    ranks.call(4, _chosen_blocks, rows)


def _without_communication(_):
    by_heads = partial(distribute_tensor, device_mesh=_mesh()["tensor"])
    packed, cache, new = draw((9, 2, 16), (1, 8, 2, 16), (1, 1, 2, 16))
    offsets, length = torch.tensor([0, 2, 9]), torch.tensor([4])
    q, pool, token = (by_heads(x.clone(), placements=[Shard(x.ndim - 2)]) for x in (packed, cache, new))
    by_head = pool.transpose(1, 2).contiguous()
    with CommDebugMode() as communication:
        out = attnkern.varlen_attention(q, q, q, offsets, offsets, 7, 7)
        decoded = attnkern.kvcache_attention(token, pool, pool, length, k_new=token, v_new=token)
        adapted = scaled_dot_product_attention(by_head, by_head, by_head)
    assert communication.get_total_counts() == 0 and out.placements == adapted.placements == q.placements
    assert_as_float64(out.full_tensor(), plain.packed_attention(*[packed.double()] * 3, offsets))
    cache[:, 4:5] = new
    assert torch.equal(pool.full_tensor(), cache)
    assert_as_float64(decoded.full_tensor(), plain.attention(new.double(), *[cache[:, :5].double()] * 2))
    with pytest.raises(attnkern.Unsupported, match="a cache that is written"):
        attnkern.kvcache_attention(token, cache, cache, length, k_new=token, v_new=token)


def test_packed_and_cached_heads_stay_where_they_are(ranks):
    ranks.call(4, _without_communication)
