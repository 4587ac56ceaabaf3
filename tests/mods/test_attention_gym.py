"""Every mask and score function of attention-gym lowers as it is, and gives what it does under vmap."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import attnkern
from attnkern.api.attention import problem_of
from attnkern.mods.ir.program import evaluate
from tests.support import plain
from tests.support.machine import DEVICE

masks, mods = (pytest.importorskip(f"attn_gym.{name}") for name in ("masks", "mods"))

HEADS, LENGTH = 2, 64


def _integers(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high)).to(DEVICE)


def _tensor(*values):
    return torch.tensor(values, device=DEVICE)


def _learned(*shapes):
    return [x.requires_grad_() for x in plain.draw(*shapes, seed=2)]


# The arguments of each factory.
MASKS = {
    "batchify_mask_mod": lambda: (masks.causal_mask, 24),
    "generate_block_diffusion_mask": lambda: (32, 4),
    "generate_dilated_sliding_window": lambda: (12, 3),
    "generate_doc_mask_mod": lambda: (masks.causal_mask, _tensor(0, 9, 40, 64)),
    "generate_global_sliding_window": lambda: (3, _integers(8, LENGTH) == 0),
    "generate_jetspec_training_mask_mod": lambda: (10, 6),
    "generate_jetspec_tree_causal_mask_mod": lambda: (5, _integers(2, LENGTH, LENGTH)),
    "generate_morton_natten": lambda: (8, 8, 3, 3),
    "generate_natten": lambda: (8, 8, 3, 5),
    "generate_packed_causal_doc_mask_mod": lambda: (_tensor(0, 9, 40, 64),),
    "generate_prefix_lm_mask": lambda: (11,),
    "generate_shared_prefix_mask_mod": lambda: (_tensor(0, 9, 40, 64), _tensor(0, 0, 0)),
    "generate_sliding_window": lambda: (7,),
    "generate_spatial_head_mask_mod": lambda: (4, 6, 10, 1, True, 8),
    "generate_sta_mask_mod_2d": lambda: ((6, 10), (2, 6), (2, 2), 4),
    "generate_sta_mask_mod_3d": lambda: ((2, 4, 6), (2, 2, 6), (2, 2, 2), 16),
    "generate_temporal_head_mask_mod": lambda: (4, 6, 10, 2),
    "generate_tiled_natten": lambda: (8, 8, 3, 3, 4, 2),
    "generate_vision_cross_attention_mask_mod": lambda: (_tensor((0, 30), (20, 64)), 32),
    "generate_vsa_mask_mod": lambda: (_integers(16, 1, HEADS, 16, 9).int(), 4, 1 + _integers(4, 16)),
}
SCORES = {
    "generate_activation_score_mod": lambda: (),
    "generate_alibi_bias": lambda: (HEADS,),
    "generate_graphormer_edge_bias": lambda: (
        *_learned((HEADS, 3, 5)),
        _integers(5, 1, LENGTH, LENGTH, 3),
        _integers(4, 1, LENGTH, LENGTH),
    ),
    "generate_graphormer_spatial_bias": lambda: (*_learned((HEADS, 7)), _integers(7, 1, LENGTH, LENGTH)),
    "generate_mla_rope_score_mod": lambda: (*_learned((1, HEADS, LENGTH, 10), (1, 1, LENGTH, 10)), HEADS, 0.25),
    "generate_sandwich_bias": lambda: (HEADS, LENGTH, 8, DEVICE),
    "generate_tanh_softcap": lambda: (2, True),
}


def _factory(name):
    return getattr(masks if name in MASKS else mods, name)


def _by_program(name, mod, scores):
    q = torch.empty(1, LENGTH, HEADS, 16, device=DEVICE)
    traced = problem_of(q, q, q, **{name: mod}).mods
    assert traced.opaque is None
    indices = torch.meshgrid(*(torch.arange(n, dtype=torch.int32, device=DEVICE) for n in scores.shape), indexing="ij")
    inputs = dict(zip(("score", "b", "h", "q_idx", "kv_idx"), (scores, *indices), strict=True))
    return evaluate(traced.mask or traced.score, traced.tensors, inputs)[0]


def test_no_factory_is_left_out():
    assert {name for name in (*dir(masks), *dir(mods)) if name.startswith("generate_")} <= {*MASKS, *SCORES}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_lowers(name):
    mask_mod = _factory(name)(*MASKS[name]())
    expected = create_mask(mask_mod, 1, HEADS, LENGTH, LENGTH, DEVICE)
    assert 0 < expected.sum() < expected.numel()
    assert torch.equal(_by_program("mask_mod", mask_mod, expected.float()), expected)


def _by_vmap(score_mod, q, k, v):
    b, h, q_idx, kv_idx = torch.cartesian_prod(*(torch.arange(n, device=DEVICE) for n in (1, HEADS, LENGTH, LENGTH))).T
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5
    logits = torch.vmap(score_mod)(scores.flatten(), b, h, q_idx, kv_idx).view_as(scores)
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(3), v)


def _assert_both_passes(name, wrap, variant):
    def step(attend, dtype):
        arguments = [x.to(dtype) if torch.is_tensor(x) and x.requires_grad else x for x in given]
        out = attend(_factory(name)(*arguments), *(x.to(dtype) for x in inputs))
        return out, *torch.autograd.grad(out, [*inputs, *learned], plain.draw(out.shape, seed=1)[0].to(dtype))

    given, inputs = SCORES[name](), [x.requires_grad_() for x in plain.draw(*[(1, LENGTH, HEADS, 16)] * 3)]
    learned = [x for x in given if torch.is_tensor(x) and x.requires_grad]
    ours = wrap(lambda score_mod, q, k, v: attnkern.attention(q, k, v, score_mod=score_mod, variant=variant))
    plain.assert_as_float64(step(ours, torch.float32), step(_by_vmap, torch.float64))


@pytest.mark.parametrize("name", SCORES)
def test_a_score_function_runs_on_a_kernel_in_both_passes(name):
    _assert_both_passes(name, lambda function: function, "triton")


@pytest.mark.parametrize("name", ["generate_tanh_softcap", "generate_mla_rope_score_mod"])
def test_it_does_so_in_a_compiled_graph(name):
    _assert_both_passes(name, torch.compile(fullgraph=True, backend="aot_eager"), "triton")
