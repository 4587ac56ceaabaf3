"""Writes finished rows of the output and the lse."""

import triton
import triton.language as tl

from attnkern.triton.device.schedule import Tile
from attnkern.triton.device.scoring import Scoring
from attnkern.triton.device.sequences import Sequence, first_statistic
from attnkern.triton.device.softmax import finish, store_stats
from attnkern.triton.device.tiles import Pointers, locate_rows
from attnkern.triton.split.work import Rows


@triton.jit
def write_rows(
    out: Pointers,
    lse: tl.tensor,
    stats: "tl.tensor | None",
    scoring: Scoring,
    sequence: Sequence,
    rows: Rows,
    kv_head: tl.tensor,
    heads: tl.tensor,
    seq_q: tl.tensor,
    v_descale: tl.tensor,  # loaded early, or the last step would wait for memory
    state: tl.tuple,
) -> None:
    top, total, acc = state
    tile = Tile(sequence, rows.head, rows.query)
    factor, row_lse = finish(top, total, scoring, tile, kv_head, v_descale)
    queries = sequence.queries
    addresses, inside = locate_rows(out, queries.batch, queries.start + rows.query, rows.head, rows.inside)
    tl.store(addresses, (acc * factor[:, None]).to(out.base.dtype.element_ty), inside)
    first_row = first_statistic(queries, rows.head, heads, seq_q)
    tl.store(lse + first_row + rows.query, row_lse, rows.inside)
    if stats is not None:
        store_stats(stats + 2 * (first_row + rows.query), rows.inside, top, total, scoring, tile)
