"""Chosen keys: each query, with a copy of its own keys, is an entry of a dense batch. A few run at a time."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from attnkern.problem import Problem, Result
from attnkern.reference import passes
from attnkern.reference.mods import TileMods
from attnkern.reference.paged_kv import movable, places, table_of
from attnkern.reference.passes import TokenGradients
from attnkern.reference.tiles import Part, QueryTile, budget_of, indexed, slices, working_dtype
from attnkern.semantics.key_indices import Queries, queries_of
from attnkern.semantics.offsets import spans_of


class ChosenTile(QueryTile):
    """Its scores are `[queries, heads, 1, n]`. The queries are `tokens`, counted over the whole batch."""

    def __init__(self, whole: Problem, queries: Queries, tokens: slice) -> None:
        assert whole.key_indices is not None
        token = torch.arange(tokens.start, tokens.stop, device=whole.q.device)
        self.at, self.is_cached = (token // whole.seq_q, token % whole.seq_q), whole.is_cached
        self.queries = own = Queries(*(field[tokens, None, None] for field in queries))
        chosen = whole.key_indices[self.at].long()  # [queries, kv_heads, n], like all that follows
        is_seen = (chosen >= own.first_key) & (chosen < own.end_key)
        if whole.left is not None:
            is_seen &= chosen >= own.position - whole.left
        if whole.right is not None:
            is_seen &= chosen <= own.position + whole.right
        chosen = chosen * is_seen
        self.invalid = own.invalid.expand(-1, whole.kv_heads, 1)
        if whole.is_cached:
            outer, inner, has_page = places(whole.k, table_of(whole), own.sequence, chosen)
            self.invalid, is_seen = self.invalid | (is_seen & ~has_page).any(2, keepdim=True), is_seen & has_page
        else:
            outer, inner = self.at[0][:, None, None], (own.start_k + chosen) * is_seen
        self.source, self.is_seen = (outer, inner, torch.arange(whole.kv_heads, device=token.device)[:, None]), is_seen
        q, k, v = movable(whole.q)[self.at].view(whole.q.dtype)[:, None], self._gather(whole.k), self._gather(whole.v)
        if whole.qv is not None:
            q, k = torch.cat([q, whole.qv[self.at][:, None]], 3), torch.cat([k, v], 3)
        batch = indexed(whole, own.sequence.flatten(), slice(None), slice(None))._replace(q=q, k=k, v=v)
        super().__init__(Part(batch, None, None, tokens, slice(0, whole.heads), slice(0, whole.kv_heads)), slice(0, 1))
        self._chosen, self._is_hidden = self.by_head(chosen), self.by_head(~is_seen)

    def _gather(self, tensor: Tensor) -> Tensor:
        """What is not seen is zeroed, since a weight of zero would not stop a NaN."""
        return movable(tensor)[self.source].masked_fill_(~self.is_seen[..., None], 0).view(tensor.dtype).transpose(1, 2)

    def by_head(self, by_kv_head: Tensor) -> Tensor:
        return by_kv_head.repeat_interleave(self.problem.group, 1)[:, :, None]

    def key_tiles(self) -> list[slice]:
        return [slice(0, self.problem.seq_k)]

    def sees_no_key(self) -> Tensor:
        return self._is_hidden.all(3, keepdim=True) if self.problem.mods is None else super().sees_no_key()

    def modded_and_masked(self, scores: Tensor, keys: slice) -> Tensor:
        if (mods := self.mods(keys)) is not None:
            scores.copy_(torch.where(mods.hidden() | self._hidden_rows, -math.inf, mods.changed(scores)))
        return scores.masked_fill_(self._is_hidden, -math.inf)

    def mods(self, keys: slice) -> TileMods | None:
        if self.problem.mods is None:
            return None
        b, h, row, kv_idx = self._place(keys)
        q_idx = self._of_query(self.queries.position) if self.is_cached else row
        return TileMods(self.problem.mods, {"b": b, "h": h[None], "q_idx": q_idx, "kv_idx": kv_idx, "row": row})

    def _of_query(self, index: Tensor) -> Tensor:
        """A query without keys has no index that a mod's tensors must hold."""
        return (index * (self.queries.end_key > 0)).int()[..., None]

    def _place(self, keys: slice) -> list[Tensor]:
        head = self._indices(self.part.heads).int()[:, None, None]
        return [self.queries.sequence.int()[..., None], head, self._of_query(self.queries.row), self._chosen.int()]

    def _ahead(self, keys: slice) -> Tensor:
        return self._chosen - self.queries.position[..., None]

    def store(self, target: Tensor, rows: Tensor) -> None:
        """From `[queries, 1, heads, width]` to `[batch, seq_q, heads, width]`, with NaN in an invalid row."""
        target[self.at] = rows[:, 0].masked_fill(self.by_head(self.invalid)[:, :, 0], math.nan).to(target.dtype)

    def add_to_keys(self, total: Tensor, terms: Tensor) -> None:
        """From `[queries, kv_heads, n, dim]` to a contiguous tensor shaped like k."""
        (outer, inner, kv_head), (_, seq_k, kv_heads, dim) = self.source, total.shape
        rows = ((outer * seq_k + inner) * kv_heads + kv_head).flatten()
        terms = terms.masked_fill_(~self.is_seen[..., None], 0).view(-1, dim)
        # On its device each of these adds in a fixed order, and the other does not.
        if total.is_cpu:
            total.view(-1, dim).index_add_(0, rows, terms)
        else:
            total.view(-1, dim).index_put_((rows,), terms, accumulate=True)


def tiles_of(problem: Problem) -> Iterator[ChosenTile]:
    queries = queries_of(problem)
    widest = max(problem.heads, problem.kv_heads * max(problem.score_dim, problem.dim_v))
    fitting = max(1, budget_of(problem) // (max(problem.chosen_keys, problem.group) * widest))
    # How a product is summed depends on its shape, so that must not depend on the other requests.
    step = 1 if problem.is_cached and problem.deterministic else fitting
    return (ChosenTile(problem, queries, tokens) for tokens in slices(0, problem.batch * problem.seq_q, step))


def attend(problem: Problem) -> Result:
    out, lse, stats, max_scores = result = problem.new_result()
    for tile in tiles_of(problem):
        rows, row_lse, softmax = passes.attend_tile(tile)
        tile.store(out, rows)
        tile.store(lse.mT[..., None], row_lse[:, None])
        if stats is not None:
            tile.store(stats.transpose(1, 2), softmax.stats().transpose(1, 2))
        if max_scores is not None:
            tile.store(max_scores.mT[..., None], softmax.key_max.transpose(1, 2))
    return result


def differentiate(
    problem: Problem, d_out: Tensor, d_lse: Tensor | None, captured_sums: Sequence[Tensor]
) -> TokenGradients:
    dtype = working_dtype(problem)
    d_q = problem.q.new_empty(problem.q.shape)
    totals = [x.new_zeros(x.shape, dtype=dtype) for x in (problem.k, problem.v)]
    d_sinks = d_q.new_empty(d_q.shape[:3], dtype=dtype)
    d_lse = d_sinks.new_zeros(()).expand_as(d_sinks) if d_lse is None else d_lse.mT
    for tile in tiles_of(problem):
        key_sums = [x.new_zeros(x.transpose(1, 2).shape, dtype=dtype) for x in (tile.problem.k, tile.problem.v)]
        its_d_out, its_d_lse = (x[tile.at][:, :, None].to(dtype) for x in (d_out, d_lse[..., None]))
        its_d_q, its_d_sinks = passes.differentiate_tile(tile, its_d_out, its_d_lse, key_sums, captured_sums)
        tile.store(d_q, its_d_q)
        # Every sequence shares the sinks, so an invalid one adds nothing to them.
        d_sinks[tile.at] = its_d_sinks.masked_fill(tile.queries.invalid, 0)[:, 0]
        for total, terms in zip(totals, key_sums, strict=True):
            tile.add_to_keys(total, terms)
    if problem.is_packed:
        invalid = spans_of(problem).invalid_keys(problem.seq_k)[:, None, None]
        totals = [total.masked_fill_(invalid, math.nan) for total in totals]
    return TokenGradients(d_q, totals[0].to(problem.k.dtype), totals[1].to(problem.v.dtype), d_sinks)
