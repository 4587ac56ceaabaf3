"""Checks of the keyword options, and of the other arguments that are plain numbers."""

import numbers
from typing import TypedDict

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from attnkern import _torch
from attnkern.api import invariance
from attnkern.api.validation.blocks import BlockSize
from attnkern.api.validation.tensors import check_per_head, check_tensor, check_writable
from attnkern.mods.ir.traced import MaskMod, ScoreMod
from attnkern.problem import Problem, default_out_dtype
from attnkern.replay import Size
from attnkern.semantics import dtypes

_FLOAT32 = torch.finfo(torch.float32)
_OUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, *dtypes.FP8_DTYPES)

Window = tuple[int | None, int | None]
Descale = Tensor | float


class Options(TypedDict, total=False):
    """The keywords of every public function, but for the two `return_` flags, on which their overloads differ."""

    causal: bool
    window: Window | None
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None
    mask_mod: MaskMod | None
    score_mod: ScoreMod | None
    block_mask: BlockMask | None
    key_indices: Tensor | None
    block_indices: Tensor | None
    block_size: BlockSize
    dropout_p: float
    q_descale: Descale | None
    k_descale: Descale | None
    v_descale: Descale | None
    out_dtype: torch.dtype | None
    out: Tensor | None
    deterministic: bool
    invariant: bool
    variant: str | None


def with_options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: int,
    seq_k: int,
    /,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    key_indices: Tensor | None = None,  # checked already
    dropout_p: float = 0.0,
    q_descale: Descale | None = None,
    k_descale: Descale | None = None,
    v_descale: Descale | None = None,
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    invariant: bool = False,
    return_lse: bool = False,
    return_max_scores: bool = False,
) -> Problem:
    _check_flag("causal", causal)
    _check_flag("deterministic", deterministic)
    _check_flag("invariant", invariant)
    _check_flag("return_lse", return_lse)
    _check_flag("return_max_scores", return_max_scores)
    _, seq_q, heads, dim = q.shape
    left, right = _window_sides(window, seq_q, seq_k)
    scale = dim**-0.5 if scale is None else _finite("scale", scale)
    if softcap is not None:
        softcap = _finite("softcap", softcap)
        if softcap <= 0:
            raise ValueError(f"softcap is {softcap}; expected a positive number, or None for no cap")
        if softcap < (least := max(1, abs(scale)) * _FLOAT32.tiny):
            raise ValueError(
                f"softcap is {softcap}; expected at least {least:.3g}, or dividing by it overflows float32"
            )
    if alibi_slopes is not None:
        check_per_head("alibi_slopes", alibi_slopes, q, {"[heads]": (heads,), "[batch, heads]": (batch, heads)})
        alibi_slopes = alibi_slopes.expand(batch, heads)
    if sinks is not None:
        check_per_head("sinks", sinks, q, {"[heads]": (heads,)})
    right = 0 if causal else right
    invariant = invariant or invariance.is_on
    deterministic = deterministic or invariant
    dropout_p = _probability("dropout_p", dropout_p)
    return Problem(
        *(q, k, v, alibi_slopes, sinks, left, right, scale, softcap, return_lse, deterministic, dropout_p),
        q_descale=None if q_descale is None else _descale("q", q_descale, q, (batch, k.shape[2])),
        k_descale=None if k_descale is None else _descale("k", k_descale, k, (batch, k.shape[2])),
        v_descale=None if v_descale is None else _descale("v", v_descale, v, (batch, k.shape[2])),
        out_dtype=None if out_dtype is None else _out_dtype(out_dtype, q),
        return_max_scores=return_max_scores,
        key_indices=key_indices,
        invariant=invariant,
    )


_OF_MODS = ("bias", "mask_mod", "score_mod", "block_mask", "block_indices", "block_size")
OPTIONS = (*(with_options.__kwdefaults__ or ()), "out", *_OF_MODS)


def dtype_of_out(out: Tensor, q: Tensor, v: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    """Checks `out` against `q` and `v`, as the caller gave them."""
    check_tensor("out", out, q, (*_OUT_DTYPES, torch.float64) if q.dtype == torch.float64 else _OUT_DTYPES)
    if out_dtype is not None and out_dtype != out.dtype:
        raise ValueError(f"out_dtype is {out_dtype!r}; expected None, or {out.dtype}, the dtype of out")
    if out.shape != (expected := (*q.shape[:-1], v.shape[-1])):
        raise ValueError(f"out has shape {tuple(out.shape)}; expected {expected}: that of q, with the head dim of v")
    check_writable("out", out)
    return out.dtype


def longest(name: str, value: int, tokens: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    is_symbolic = isinstance(value, torch.SymInt)
    value = value if is_symbolic or isinstance(value, Size) else int(value)
    if _is_negative_when_traced(value) if is_symbolic or torch.compiler.is_compiling() else value < 0:
        raise ValueError(f"{name} is {value}; expected at least 0")
    return torch.sym_min(value, tokens) if is_symbolic else min(value, tokens)


def _is_negative_when_traced(value: int) -> bool:
    """A length that was read from a tensor has no value yet, so the graph checks it as it runs."""
    # This import and the check load sympy, which an eager call must not wait for.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    if guard_or_false(value < 0):
        return True
    _torch.check(value >= 0)
    return False


def check_descale(name: str, descale: Descale, tensor: Tensor, owner: str = "q") -> None:
    """All but its shape."""
    if tensor.dtype not in dtypes.FP8_DTYPES:
        raise ValueError(f"{name} is given for {tensor.dtype} values; expected None, since only fp8 has descales")
    if isinstance(descale, Tensor):
        check_tensor(name, descale, tensor, (torch.float32,), owner)
    elif _finite(name, descale) < 0:
        raise ValueError(f"{name} is {descale}; expected at least 0")


def _descale(side: str, descale: Descale, tensor: Tensor, shape: tuple[int, int]) -> Tensor:
    name = f"{side}_descale"
    check_descale(name, descale, tensor)
    if not isinstance(descale, Tensor):
        return tensor.new_full((), float(descale), dtype=torch.float32).expand(shape)
    if descale.shape not in ((), (1,), shape):
        raise ValueError(f"{name} has shape {tuple(descale.shape)}; expected a scalar or [batch, kv_heads] = {shape}")
    return descale.expand(shape)


def _out_dtype(dtype: torch.dtype, q: Tensor) -> torch.dtype | None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"out_dtype is {dtype!r}; expected a torch.dtype or None")
    if dtype == default_out_dtype(q):
        return None
    if dtype not in _OUT_DTYPES:
        raise ValueError(f"out_dtype is {dtype}; expected that of q, or one of {', '.join(map(str, _OUT_DTYPES))}")
    return dtype


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected True or False")


def _finite(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number or None")
    if not abs(value) <= _FLOAT32.max:
        raise ValueError(f"{name} is {value}; expected a number that is finite in float32")
    return float(value)


def _probability(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if not 0 <= value < 1:
        raise ValueError(f"{name} is {value}; expected at least 0 and less than 1")
    return float(value)


def _window_sides(window: Window | None, seq_q: int, seq_k: int) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list):
        raise TypeError(f"window is {window!r}; expected a pair (left, right), or None")
    if len(window) != 2:
        raise ValueError(f"window is {window!r}; expected a pair (left, right)")
    for side in window:
        if side is None:
            continue
        if isinstance(side, bool) or not isinstance(side, numbers.Integral):
            raise TypeError(f"window is {window!r}; expected each side to be an integer or None")
        if side < 0:
            raise ValueError(f"window is {window!r}; expected each side to be at least 0, or None to leave it open")
    left, right = window
    # A wider side hides nothing more, and would overflow the kernels' 32-bit positions.
    return None if left is None else min(int(left), seq_k), None if right is None else min(int(right), seq_q)
