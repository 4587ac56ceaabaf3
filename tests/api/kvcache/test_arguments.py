"""A malformed argument of `kvcache_attention` gets an error that names it. A call that is refused writes nothing."""

import pytest
import torch

import attnkern
from tests.support.formats import E4M3, E5M2
from tests.support.serving import Cached, attend, for_explain, only_appending, serve_and_check

Q, K, V = torch.zeros(3, 1, 4, 8), torch.zeros(6, 4, 2, 8), torch.zeros(6, 4, 2, 16)
LENGTHS, TABLE = torch.tensor([0, 2, 7], dtype=torch.int32), torch.arange(6).view(3, 2)
K_NEW, V_NEW = torch.ones(3, 1, 2, 8), torch.ones(3, 1, 2, 16)
PAGED = {"q": Q, "k_cache": K, "v_cache": V, "cache_seqlens": LENGTHS, "page_table": TABLE}
PAGED |= {"k_new": K_NEW, "v_new": V_NEW}
PACKED = PAGED | {"q": Q[:, 0], "k_new": K_NEW[:, 0], "v_new": V_NEW[:, 0], "cu_seqlens_q": torch.arange(4)}
FP8 = PAGED | {"k_cache": K.to(E4M3), "v_cache": V.to(E4M3)}

# A well-formed call, an argument, its value, the error, and how the message shows the value.
MALFORMED = [
    (PAGED, "q", Q[0], ValueError, "(1, 4, 8)"),
    (PAGED, "k_cache", K[0], ValueError, "(4, 2, 8)"),
    (PAGED, "k_cache", K.half(), TypeError, "float16"),
    (PAGED, "k_cache", K[..., :4], ValueError, "head dim 4"),
    (PAGED, "k_cache", torch.zeros(6, 4, 3, 8), ValueError, "3 heads"),
    (PAGED, "k_cache", K[:1].expand_as(K), ValueError, "strides (0,"),
    (PAGED | {"v_cache": V[:, :0]}, "k_cache", K[:, :0], ValueError, "page size 0"),
    (PAGED | {"page_table": None}, "k_cache", K, ValueError, "batch size 6"),
    (PAGED, "v_cache", V[:5], ValueError, "(5, 4, 2, 16)"),
    (PAGED, "v_cache", V.to(E4M3), TypeError, "e4m3"),
    (PAGED, "v_cache", V.to("meta"), ValueError, "meta"),
    (PAGED, "cache_seqlens", 5, TypeError, "int"),
    (PAGED, "cache_seqlens", None, TypeError, "None"),
    (PAGED, "cache_seqlens", LENGTHS.float(), TypeError, "float32"),
    (PAGED, "cache_seqlens", LENGTHS[:2], ValueError, "(2,)"),
    (PAGED, "cache_seqlens", LENGTHS.to("meta"), ValueError, "meta"),
    (PAGED, "page_table", TABLE.tolist(), TypeError, "list"),
    (PAGED, "page_table", TABLE.short(), TypeError, "int16"),
    (PAGED, "page_table", TABLE[:, 0], ValueError, "(3,)"),
    (PAGED, "page_table", TABLE[:2], ValueError, "(2, 2)"),
    (PAGED, "k_new", None, ValueError, "None"),
    (PAGED, "k_new", K_NEW.half(), TypeError, "float16"),
    (PAGED, "k_new", K_NEW[:2], ValueError, "(2, 1, 2, 8)"),
    (PAGED, "k_new", K_NEW[:, 0], ValueError, "(3, 2, 8)"),
    (PAGED, "k_new", K_NEW.clone().requires_grad_(), ValueError, "requires grad"),
    (PAGED, "v_new", None, ValueError, "None"),
    (PAGED, "v_new", K_NEW, ValueError, "(3, 1, 2, 8)"),
    (PAGED, "v_new", V_NEW.repeat(1, 2, 1, 1), ValueError, "(3, 2, 2, 16)"),
    (PAGED, "max_seqlen_q", 1, ValueError, "1"),
    (PAGED, "num_splits", 0, ValueError, "0"),
    (PAGED, "num_splits", 2.0, TypeError, "2.0"),
    (PAGED, "num_splits", True, TypeError, "True"),
    (PAGED, "dropout_p", 0.1, ValueError, "0.1"),
    (PAGED, "alibi_slopes", torch.ones(6, 4), ValueError, "(6, 4)"),
    (PAGED, "k_descale", 0.5, ValueError, "float32"),
    (PAGED, "variant", "fastest", ValueError, "'fastest'"),
    (PACKED, "q", Q, ValueError, "(3, 1, 4, 8)"),
    (PACKED, "cu_seqlens_q", [0, 1, 2, 3], TypeError, "list"),
    (PACKED, "cache_seqlens", LENGTHS[:1], ValueError, "(1,)"),
    (PACKED, "k_new", K_NEW[:2, 0], ValueError, "(2, 2, 8)"),
    (PACKED, "max_seqlen_q", -1, ValueError, "-1"),
    (FP8, "k_new", K_NEW.to(E5M2), TypeError, "e5m2"),
    (FP8, "k_new", K_NEW.double(), TypeError, "float64"),
    (FP8, "k_descale", torch.ones(6, 2), ValueError, "(6, 2)"),
    (FP8, "v_descale", torch.tensor(-1.0), ValueError, "-1"),
]


def _explain(**call):
    *tensors, options = for_explain(call)
    return attnkern.explain(*tensors, **options)


@pytest.mark.parametrize("function", [attnkern.kvcache_attention, _explain])
@pytest.mark.parametrize(
    ("call", "name", "value", "error", "shown"), MALFORMED, ids=[f"{row[1]}-{row[4]}" for row in MALFORMED]
)
def test_error_names_the_argument(function, call, name, value, error, shown):
    with only_appending(call, writes=False), pytest.raises(error, match=rf"^{name} .*; expected ") as raised:
        function(**call | {name: value})
    assert shown in str(raised.value).partition("; expected ")[0]


def test_options_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        attnkern.kvcache_attention(Q, K, V, LENGTHS, TABLE)


def test_explain_takes_no_offsets_for_the_keys_of_a_cache():
    with pytest.raises(TypeError, match=r"^cu_seqlens_k .*; expected "):
        _explain(**PACKED, cu_seqlens_k=PACKED["cu_seqlens_q"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cache_seqlens", "page_table", "k_new"])
def test_tensor_left_on_the_cpu_is_named(name):
    with pytest.raises(ValueError, match=rf"^{name} is on device cpu"):
        attnkern.kvcache_attention(**{key: value if key == name else value.cuda() for key, value in PAGED.items()})


@pytest.mark.parametrize("variant", [name for name in attnkern.variants() if name != "torch"])
def test_variant_that_refuses_writes_nothing(variant):
    call = Cached(1, (5, 20), append=True, dtype=torch.float64).call()
    with only_appending(call, writes=False), pytest.raises(attnkern.Unsupported, match=variant):
        attend(variant, call)


@pytest.mark.parametrize("variant", [None, *attnkern.variants()])
@pytest.mark.parametrize("name", ["q", "v_cache", "sinks"])
def test_gradient_is_refused_and_nothing_is_written(variant, name):
    call = Cached(1, (5, 20), append=True, sinks=True).call()
    needy = call | {name: call[name].detach().requires_grad_()}
    with only_appending(call, writes=False), pytest.raises(attnkern.Unsupported, match="cache has no gradient"):
        attend(variant, needy)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_input_that_needs_a_gradient_runs_where_none_is_recorded(mode):
    call = Cached(1, (5, 20), append=True).call()
    call["q"].requires_grad_(), call["k_new"].requires_grad_()
    with mode():
        out, _ = serve_and_check(None, call)
    assert not out.requires_grad
