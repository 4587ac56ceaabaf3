"""The table of backends, in order of preference, and the choice among them."""

import torch

from attnkern import _torch
from attnkern.backend import Backend, Cards, Feature, Unsupported
from attnkern.flex.backend import FlexBackend
from attnkern.problem import Problem, has_aligned_rows
from attnkern.reference import ReferenceBackend
from attnkern.semantics import dtypes
from attnkern.triton.backend import TritonBackend
from attnkern.triton.codegen.dense import dense_mod

_HALF = (torch.float16, torch.bfloat16, *dtypes.FP8_DTYPES)
_UP_TO_FLOAT32 = (torch.float16, torch.bfloat16, torch.float32, *dtypes.FP8_DTYPES)
_FLEX_LACKS: tuple[Feature, ...] = ("dropout", "cache", "max scores", "key indices", "invariant")


def _portable(name: str, *, use_tma: bool, persistent: bool) -> Backend:
    return TritonBackend(
        name,
        folder="portable",
        switches={"use_tma": use_tma, "persistent": persistent},
        cards=Cards((9, 0) if use_tma else (8, 0)),
        dtypes=_UP_TO_FLOAT32,
        head_dims=(576, 512),
        lacks=("qv on all keys",),
    )


BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        TritonBackend(
            "hopper",
            folder="hopper",
            is_gluon=True,
            cards=Cards((9, 0), (9, 0)),
            dtypes=_HALF,
            head_dims=(576, 512),
            fallbacks=("triton_tma", "split_kv"),
        ),
        TritonBackend(
            "ampere",
            folder="ampere",
            is_gluon=True,
            cards=Cards((8, 0), (8, 9)),
            dtypes=(torch.float16, torch.bfloat16),
            head_dims=(256, 256),
            lacks=("cache", "qv", "key indices", "invariant", "mods", "fp8"),
            fallbacks=("triton",),
        ),
        _portable("triton_tma", use_tma=True, persistent=False),
        _portable("triton", use_tma=False, persistent=False),
        _portable("triton_persistent_tma", use_tma=True, persistent=True),
        _portable("triton_persistent", use_tma=False, persistent=True),
        TritonBackend(
            "split_kv",
            folder="split_kv",
            cards=Cards((8, 0)),
            dtypes=_UP_TO_FLOAT32,
            head_dims=(576, 512),
            lacks=("backward", "dropout", "packed keys", "key indices"),
        ),
        ReferenceBackend("torch", lacks=("invariant",)),
        FlexBackend("flex_inductor", is_fused=True, dtypes=_UP_TO_FLOAT32, lacks=_FLEX_LACKS),
        FlexBackend("flex_eager", is_fused=False, dtypes=_UP_TO_FLOAT32, lacks=_FLEX_LACKS),
    )
}
_KERNELS = tuple(name for name, backend in BACKENDS.items() if backend.cards is not None)
# The device type on which a call that names no variant runs a kernel. The interpreter is only for tests.
KERNEL_DEVICE = "cuda"
# Nothing is gained by splitting so few keys, or with about a tile for each SM.
_UNSPLIT_KEYS, _ENOUGH_TILES = 512, 128


def named(variant: str) -> Backend:
    if not isinstance(variant, str):
        raise TypeError(f"variant is {variant!r}; expected a name or None")
    if variant not in BACKENDS:
        raise ValueError(f"variant is {variant!r}; expected one of {', '.join(BACKENDS)}")
    return BACKENDS[variant]


def select(problem: Problem, variant: str | None) -> Backend:
    """The named backend, or with no name the first candidate that fits. Raises Unsupported with their reasons."""
    if variant is not None:
        candidates: tuple[str, ...] = (named(variant).name,)
    elif problem.q.device.type != KERNEL_DEVICE:
        candidates = ("torch",)
    elif problem.mods is not None and problem.mods.opaque is not None:
        # No kernel of ours can run such a mod, and `torch` is far slower than compiled Flex.
        candidates = ("flex_inductor", "torch")
    elif problem.key_indices is not None and not _has_wide_rows(problem):
        # `hopper` would give each query a tile of 64 rows.
        candidates = ("triton", *_KERNELS, "torch")
    elif _has_few_queries(problem):
        candidates = (*_before_split_kv(problem), "split_kv", *_KERNELS, "torch")
    elif problem.is_cached and not _has_aligned_keys(problem):
        # `hopper` would copy the whole cache.
        candidates = ("triton", *_KERNELS, "torch")
    else:
        candidates = (*_KERNELS, "torch")
    refusals = {}
    for name in candidates:
        if not (reasons := BACKENDS[name].reasons(problem)):
            return BACKENDS[name]
        refusals[name] = f"variant {name!r} cannot run this problem: {'; '.join(reasons)}"
    raise Unsupported("\n".join(refusals.values()))


def _has_few_queries(problem: Problem) -> bool:
    # Without a cache, `deterministic=True` keeps the kernel that the same call would get with gradients.
    if problem.cu_seqlens_k is not None or (problem.has_fixed_splits and not problem.is_cached):
        return False
    # `split_kv` has no kernel for tangents.
    return _has_at_most(problem, problem.short_queries) and (problem.is_cached or not _torch.has_dual_level())


def _before_split_kv(problem: Problem) -> tuple[str, ...]:
    """`split_kv` pays for each tile to split its keys and to pack a group. Some calls with few queries need neither."""
    if _suits_hopper(problem):
        return ("hopper",)
    if problem.is_cached or problem.k.itemsize == 1 or not _has_aligned_keys(problem):
        return ()
    # A decode keeps one kernel as its keys grow.
    is_decode = not _holds(problem, problem.longest_q > 1)
    is_short = not is_decode and _holds(problem, problem.seq_k <= _UNSPLIT_KEYS)
    if not (is_short or _holds(problem, problem.batch * problem.heads >= _ENOUGH_TILES)):
        return ()
    if problem.q.itemsize == 4:
        # A float32 tile of `split_kv` has 16 rows, and each such tile reads and converts K again.
        return ("triton_tma",) if _holds(problem, problem.longest_q > 16) else ()
    # `hopper` reads the keys again for each head of a group. It can afford twice the group on few keys, and twice
    # that with a bias, which it loads by TMA.
    group = 2 if is_short else 1
    if problem.mods is None:
        gains = _holds(problem, problem.group <= group) and not is_decode
    else:
        gains = _holds(problem, problem.group <= 2 * group) and dense_mod(problem) is not None
    # Wider heads have no tile of 64 rows.
    return ("hopper",) if gains and max(problem.dim, problem.dim_v) <= 128 else ()


def _suits_hopper(problem: Problem) -> bool:
    """Of a call with few queries."""
    if problem.mods is not None or problem.has_fixed_splits or problem.q.itemsize == 4:
        return False
    if _has_wide_rows(problem):
        return True
    # Beyond the 16 rows of one small MMA the softmax is the limit, which `hopper` hides behind its loads and MMAs.
    is_narrow = problem.is_cached and problem.k.itemsize == 2 and problem.dim <= 128 and problem.dim_v <= 128
    is_plain = problem.qv is None and _has_aligned_keys(problem)
    # `split_kv` has no room to load one of those larger blocks while it computes another.
    has_large_blocks = problem.invariant and max(problem.dim, problem.dim_v) > 64
    return is_narrow and is_plain and (has_large_blocks or not _has_at_most(problem, 16 // max(1, problem.group)))


def _has_wide_rows(problem: Problem) -> bool:
    """Which `hopper` reads in place."""
    return max(problem.score_dim, problem.dim_v) > 256 and _has_aligned_keys(problem)


def _has_aligned_keys(problem: Problem) -> bool:
    return has_aligned_rows(problem.k) and has_aligned_rows(problem.v)


def _has_at_most(problem: Problem, queries: int) -> bool:
    return _holds(problem, problem.longest_q <= queries)


def _holds(problem: Problem, condition: bool) -> bool:
    """A condition on sizes, which may be symbolic."""
    if not (torch.compiler.is_compiling() or isinstance(condition, torch.SymBool)):
        return condition
    # This import loads sympy, which an eager call must not wait for.
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    # A guard costs a graph its range of lengths, which only a cache is worth.
    return guard_or_false(condition) if problem.is_cached else statically_known_true(condition)
