"""What to compute: the arguments of a call, checked and in one normal form."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern import _torch
from attnkern.mods.ir.traced import TracedMods, UserMods

# Set to 1, it has the values of tensors checked, even if that means waiting for a GPU.
CHECK_VARIABLE = "ATTNKERN_CHECK"
# Up to this many queries times heads of a group, memory and not arithmetic limits a request.
_SHORT_ROWS = 64
# In bytes: of TMA's addresses and strides, and of the widest copy.
ALIGNMENT = 16


class Problem(NamedTuple):
    """One attention call. Code that is handed a Problem never validates it again.

    Query `i` of a sequence sits at position `p = i + seq_k - seq_q` and sees the keys from `p - left` to `p + right`.
    Packed sequences are a batch of one, whose rows divide at the `cu_seqlens`. With `cache_seqlens`, `k` and `v` are
    a cache with a row or a list of pages for each sequence, and only the queries can be packed.
    """

    q: Tensor  # [batch, seq_q, heads, dim]
    k: Tensor  # [batch, seq_k, kv_heads, dim]
    v: Tensor  # [batch, seq_k, kv_heads, dim_v]
    alibi_slopes: Tensor | None  # [sequences, heads]
    sinks: Tensor | None  # [heads]
    left: int | None  # None is open; otherwise 0 to seq_k
    right: int | None  # None is open; otherwise 0 to seq_q. Causal is 0
    scale: float
    softcap: float | None
    return_lse: bool
    deterministic: bool = False
    dropout_p: float = 0.0
    dropout_seed: Tensor | None = None  # two int32, drawn once a variant is chosen; None without dropout
    cu_seqlens_q: Tensor | None = None  # [sequences + 1], int32 or int64, any stride. Their values may be anything
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int = 0  # the caller's word, at most seq_q; 0 unless packed
    max_seqlen_k: int = 0
    q_descale: Tensor | None = None  # float32 [sequences, kv_heads], any strides; None is 1
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    out_dtype: torch.dtype | None = None  # None is `default_out_dtype`
    cache_seqlens: Tensor | None = None  # [sequences], like the offsets. It does not count the new tokens
    page_table: Tensor | None = None  # [sequences, max_pages], like the offsets. k and v are then [pages, page_size]
    seq_new: int = 0  # rows of the NewTokens, which are in the cache by now. Packed, they are divided like the queries
    num_splits: int | None = None
    cache_leftpad: Tensor | None = None  # [sequences], like the offsets. The slots before it hold no key
    qv: Tensor | None = None  # [batch, seq_q, heads, dim_v], only with a cache. `qv · v` is added to `q · k`
    return_stats: bool = False  # those of `semantics/stats.py`, for a backward pass or a merge
    return_max_scores: bool = False
    # [batch, seq_q, kv_heads, n], like the offsets. One list for all the KV heads has a stride of 0
    key_indices: Tensor | None = None
    invariant: bool = False  # only beside `deterministic`
    mods: TracedMods | None = None  # bias, mask_mod, score_mod and block_mask; None if there is none of them
    out: Tensor | None = None  # the caller's, [batch, seq_q, heads, dim_v]. A backend gets only one that it `can_write`

    @property
    def batch(self) -> int:
        return self.q.shape[0]

    @property
    def is_packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def is_cached(self) -> bool:
        return self.cache_seqlens is not None

    @property
    def has_mask(self) -> bool:
        """Whether a traced mask, a boolean bias or a BlockMask hides pairs."""
        return self.mods is not None and (self.mods.mask is not None or self.mods.grid is not None)

    @property
    def has_fixed_splits(self) -> bool:
        """Whether its batch must not choose a request's kernel or splits. Invariant kernels give the same bits."""
        return self.deterministic and not self.invariant

    @property
    def changes_scores(self) -> bool:
        """Whether a soft cap, ALiBi or a score function follows the scale."""
        has_score_mod = self.mods is not None and self.mods.score is not None
        return has_score_mod or self.softcap is not None or self.alibi_slopes is not None

    @property
    def sequences(self) -> int:
        return self.batch if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def seq_q(self) -> int:
        return self.q.shape[1]

    @property
    def seq_k(self) -> int:
        """Of a cache, the most keys that a sequence can have."""
        return capacity(self.k, self.page_table)

    @property
    def chosen_keys(self) -> int:
        """The entries of a query's `key_indices`."""
        assert self.key_indices is not None
        return self.key_indices.shape[3]

    @property
    def longest_q(self) -> int:
        return self.max_seqlen_q if self.is_packed else self.seq_q

    @property
    def short_queries(self) -> int:
        """The most queries of a short request. A decode always is one."""
        return max(1, _SHORT_ROWS // max(1, self.group))

    @property
    def heads(self) -> int:
        return self.q.shape[2]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def group(self) -> int:
        """How many query heads read each KV head."""
        return self.heads // self.kv_heads

    @property
    def dim(self) -> int:
        return self.q.shape[3]

    @property
    def dim_v(self) -> int:
        return self.v.shape[3]

    @property
    def score_dim(self) -> int:
        """The terms of one dot product."""
        return self.dim if self.qv is None else self.dim + self.dim_v

    @property
    def keys_seen_at_ends(self) -> tuple[int, int]:
        """How many keys the first query sees, and the last, in a sequence of the mean lengths."""
        seq_q = self.seq_q * self.batch // self.sequences
        seq_k = self.seq_k if self.is_cached else self.seq_k * self.batch // self.sequences
        return self._keys_seen(seq_k - seq_q, seq_k), self._keys_seen(seq_k - 1, seq_k)

    def _keys_seen(self, position: int, seq_k: int) -> int:
        first = 0 if self.left is None else max(0, position - self.left)
        end = seq_k if self.right is None else min(seq_k, position + self.right + 1)
        return max(0, end - first)

    @property
    def is_empty(self) -> bool:
        """Whether the shapes alone say that there is no query-key pair."""
        if self.key_indices is not None and self.chosen_keys == 0:
            return True
        return self.q.numel() == 0 or self.k.numel() == 0 or self.seq_k == 0 or self.sequences == 0

    @property
    def tensors(self) -> list[Tensor]:
        """Those that may hold real numbers."""
        optional: tuple[Tensor | None, ...]
        optional = (self.alibi_slopes, self.sinks, self.q_descale, self.k_descale, self.v_descale, self.qv)
        if (mods := self.mods) is not None:
            optional += (*mods.tensors, *(() if mods.opaque is None else mods.opaque.learned))
        return [self.q, self.k, self.v, *[tensor for tensor in optional if tensor is not None]]

    @property
    def needs_gradient(self) -> bool:
        if not torch.is_grad_enabled():
            return False
        if _torch.is_under_transform():
            return any(_torch.requires_grad_inside(tensor) for tensor in self.tensors)
        return any(tensor.requires_grad for tensor in self.tensors)

    @property
    def has_tangent(self) -> bool:
        if not _torch.has_dual_level():
            return False
        read = () if self.mods is None or self.mods.opaque is None else self.mods.opaque.read
        return any(_torch.has_tangent(tensor) for tensor in (*self.tensors, *read))

    @property
    def result_dtype(self) -> torch.dtype:
        return default_out_dtype(self.q) if self.out_dtype is None else self.out_dtype

    def new_out(self) -> Tensor:
        if self.out is not None:
            return self.out
        return self.q.new_empty((self.batch, self.seq_q, self.heads, self.dim_v), dtype=self.result_dtype)

    def new_lse(self) -> Tensor:
        return self.q.new_empty((self.batch, self.heads, self.seq_q), dtype=torch.float32)

    def new_stats(self) -> Tensor:
        return self.q.new_empty((self.batch, self.heads, self.seq_q, 2), dtype=torch.float32)

    def new_max_scores(self) -> Tensor | None:
        return self.new_lse() if self.return_max_scores else None

    def new_result(self) -> "Result":
        stats = self.new_stats() if self.return_stats else None
        return Result(self.new_out(), self.new_lse(), stats, self.new_max_scores())

    def returned(self, out: Tensor, result: "Result") -> Tensor | tuple[Tensor, ...]:
        """What a public function returns beside `out`, which has the caller's axes already."""
        asked = (result.lse if self.return_lse else None, result.max_scores)
        # Unlike indexing, squeeze has a backward pass that copies nothing.
        by_row = [tensor.squeeze(0) if self.is_packed else tensor for tensor in asked if tensor is not None]
        return (out, *by_row) if by_row else out

    def new_dual_result(self) -> "DualResult":
        return DualResult(*self.new_result(), self.new_out(), self.new_lse())

    def new_gradients(self) -> "Gradients":
        """Without those of captured tensors, which are sums and start from zero."""
        sinks = None if self.sinks is None else self.sinks.new_empty(self.heads)
        q, k, v = (tensor.new_empty(tensor.shape) for tensor in (self.q, self.k, self.v))
        return Gradients(q, k, v, sinks)


class NewTokens(NamedTuple):
    """What is written to a cache before its Problem is run. Each has the dtype of its cache, or is wider than fp8."""

    k: Tensor  # [batch, seq_new, kv_heads, dim]
    v: Tensor  # [batch, seq_new, kv_heads, dim_v]


class CacheWrite(NamedTuple):
    """The checked arguments of `write_cache`. Rows that are wider than their cache are divided by their descale."""

    k_cache: Tensor  # [pages, page_size, kv_heads, dim]
    v_cache: Tensor
    k: Tensor  # [tokens, kv_heads, dim]
    v: Tensor
    slots: Tensor  # [tokens], int32 or int64, any stride. Their values may be anything
    k_descale: Tensor | None  # float32 [tokens, kv_heads], any strides
    v_descale: Tensor | None
    k_descale_number: float | None  # in place of that tensor, which would take a launch to fill
    v_descale_number: float | None


class Call(NamedTuple):
    """The checked arguments of a public function. The mods are not in the Problem until they are traced."""

    problem: Problem
    mods: UserMods | None = None
    new: NewTokens | None = None
    out: Tensor | None = None  # as the caller gave it


class Result(NamedTuple):
    out: Tensor
    lse: Tensor  # A backend may leave it unwritten if the Problem does not ask for it
    stats: Tensor | None = None
    max_scores: Tensor | None = None  # like the lse: each row's largest logit, without its sink


class Outcome(NamedTuple):
    """What a backward pass starts from: the results of the forward pass, and the loss's gradients for them."""

    out: Tensor  # contiguous, and like d_out in the dtype of q
    stats: Tensor  # contiguous. It has no elements if the backend does not read them
    d_out: Tensor  # any strides, as autograd delivers them
    d_lse: Tensor | None  # contiguous


class Gradients(NamedTuple):
    """Each is contiguous, and has the shape and dtype of its input."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    captured: tuple[Tensor, ...] = ()  # one for each of `mods.wanted`


class Tangents(NamedTuple):
    """Of a Problem's tensors, with their shapes and dtypes and any strides. None is zero."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    captured: Sequence[Tensor] = ()  # one for each of `mods.wanted`


class DualResult(NamedTuple):
    """A Result, and the tangents of its output and its lse."""

    out: Tensor
    lse: Tensor
    stats: Tensor | None
    max_scores: Tensor | None
    t_out: Tensor
    t_lse: Tensor


def has_aligned_strides(tensor: Tensor) -> bool:
    step = ALIGNMENT // tensor.itemsize
    *outer, (dim, dim_stride) = zip(tensor.shape, tensor.stride(), strict=True)
    return (dim_stride == 1 or dim == 1) and all(size == 1 or (gap > 0 and gap % step == 0) for size, gap in outer)


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether, from an aligned address, every row can be copied 16 bytes at a time."""
    return tensor.shape[3] * tensor.itemsize % ALIGNMENT == 0 and has_aligned_strides(tensor)


def default_out_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.itemsize == 1 else q.dtype


def capacity(k: Tensor, page_table: Tensor | None) -> int:
    return k.shape[1] if page_table is None else k.shape[1] * page_table.shape[1]
