"""What to compute: the arguments of a call, checked and in one normal form."""

from typing import NamedTuple

import torch
from torch import Tensor


class Problem(NamedTuple):
    """One attention call. Code that is handed a Problem never validates it again.

    Query `i` sits at position `p = i + seq_k - seq_q` and sees the keys from `p - left` to `p + right`.
    """

    q: Tensor  # [batch, seq_q, heads, dim]
    k: Tensor  # [batch, seq_k, kv_heads, dim]
    v: Tensor  # [batch, seq_k, kv_heads, dim_v]
    alibi_slopes: Tensor | None  # [batch, heads]
    sinks: Tensor | None  # [heads]
    left: int | None  # None is open; otherwise 0 to seq_k
    right: int | None  # None is open; otherwise 0 to seq_q. Causal is 0
    scale: float
    softcap: float | None
    return_lse: bool

    @property
    def batch(self) -> int:
        return self.q.shape[0]

    @property
    def seq_q(self) -> int:
        return self.q.shape[1]

    @property
    def seq_k(self) -> int:
        return self.k.shape[1]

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
    def keys_seen_at_ends(self) -> tuple[int, int]:
        """How many keys the first query sees, and the last."""
        return self._keys_seen(self.seq_k - self.seq_q), self._keys_seen(self.seq_k - 1)

    def _keys_seen(self, position: int) -> int:
        first = 0 if self.left is None else max(0, position - self.left)
        end = self.seq_k if self.right is None else min(self.seq_k, position + self.right + 1)
        return max(0, end - first)

    @property
    def is_empty(self) -> bool:
        """Whether there is no query-key pair at all."""
        return self.q.numel() == 0 or self.seq_k == 0

    @property
    def tensors(self) -> list[Tensor]:
        return [t for t in (self.q, self.k, self.v, self.alibi_slopes, self.sinks) if t is not None]

    def new_out(self) -> Tensor:
        return self.q.new_empty((self.batch, self.seq_q, self.heads, self.dim_v))

    def new_lse(self) -> Tensor:
        return self.q.new_empty((self.batch, self.heads, self.seq_q), dtype=torch.float32)
