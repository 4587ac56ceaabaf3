"""The forward pass over a cache. It runs like packed sequences whose keys are those that a request's queries see."""

import torch
from torch import Tensor

from attnkern.problem import Problem
from attnkern.reference import batching, empty, forward, packed
from attnkern.reference.pool import Pool, table_of
from attnkern.requests import requests_of
from attnkern.spans import Spans


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    """The Problem may be empty: a cache without room still has requests that can be broken."""
    if problem.q.numel() == 0 or problem.sequences == 0:
        return empty.attend(problem)
    if problem.qv is not None:
        q, k = torch.cat([problem.q, problem.qv], 3), torch.cat([problem.k, problem.v], 3)
        problem = problem._replace(q=q, k=k, qv=None)
    flat = _with_packed_queries(problem)
    spans = _spans(problem)
    spans, batches = (spans, []) if problem.is_empty else batching.plan(flat, spans)
    out, lse = packed.assemble(flat, spans, (_attend(flat, spans, batch) for batch in batches))
    rows = (problem.batch, problem.seq_q)
    # Autograd forbids a change in place to a view that an op returns.
    return out[0].unflatten(0, rows).detach(), problem.new_lse().copy_(lse[0].unflatten(1, rows).transpose(0, 1))


def _with_packed_queries(problem: Problem) -> Problem:
    most_keys = problem.seq_k if problem.left is None else min(problem.seq_k, problem.left + problem.longest_q)
    if problem.is_packed:
        return problem._replace(max_seqlen_k=most_keys)
    return problem._replace(
        q=problem.q.flatten(0, 1)[None],
        cu_seqlens_q=_dense_offsets(problem),
        max_seqlen_q=problem.seq_q,
        max_seqlen_k=most_keys,
    )


def _spans(problem: Problem) -> Spans:
    """Unlike those of packed keys, the spans of these count from the start of each request."""
    requests = requests_of(problem)
    broken = ~requests.fits
    if problem.page_table is not None:
        broken |= requests.bad_pages(problem).any(1)
    start_q = requests.start_q if problem.is_packed else _dense_offsets(problem)[:-1]
    return Spans(start_q, requests.length_q, requests.first_key, requests.end_key - requests.first_key, broken)


def _dense_offsets(problem: Problem) -> Tensor:
    return torch.arange(problem.batch + 1, device=problem.q.device) * problem.seq_q


def _attend(problem: Problem, spans: Spans, batch: batching.Batch) -> packed.BatchResult:
    dense, padding, queries = packed.padded_queries(problem, spans, batch)
    origin = spans.start_k[batch.sequences] - padding.keys
    pool = Pool(problem.k, problem.v, table_of(problem), batch.sequences, origin)
    # These give the tiles their shapes, and are never read.
    k, v = (x.new_empty(()).expand(dense.batch, batch.seq_k, *x.shape[2:]) for x in (problem.k, problem.v))
    dense = dense._replace(k=k, v=v, cache_seqlens=None, page_table=None)
    return queries, *forward.attend(dense, padding, pool)[:2]
