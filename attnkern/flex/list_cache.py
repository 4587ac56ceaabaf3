"""Keeps the block lists of a caller's mask, so that a repeated call does not evaluate it again.

The key notices an ordinary write to a captured tensor. It misses one through `.data` or by a graph's replay, and the
host may not wait to compare values. So the device compares them with a snapshot, and where they differ it takes lists
that leave every block to the mask: slower, and as right. Such entries expire, so that this does not last.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from attnkern._torch import version_of
from attnkern.flex import constants, sparsity
from attnkern.flex.blocks import BlockLists
from attnkern.flex.operands import Operands

MAX_ENTRIES = 64
MAX_BYTES = 128 << 20
# Larger tensors cost about as much to compare as the mask does to evaluate.
MAX_SNAPSHOT_BYTES = 8 << 20
USES_OF_A_SNAPSHOT = 64


@dataclass
class _Entry:
    shapes: list[torch.Size]
    exact: Tensor  # every list, end to end, so that one kernel chooses among them
    cautious: Tensor | None
    snapshots: list[Tensor]
    uses: int = 0

    @property
    def nbytes(self) -> int:
        return self.exact.nbytes * (2 if self.snapshots else 1) + sum(tensor.nbytes for tensor in self.snapshots)


# Every caller holds the lock of `attend.isolated`.
_ENTRIES: OrderedDict[Hashable, _Entry] = OrderedDict()


def block_lists(operands: Operands, find_kinds: Callable[[Operands], Tensor], both_ways: bool) -> list[BlockLists]:
    """As `sparsity.lists_of` gives them."""
    key = _key(operands, both_ways)
    assert operands.mask is not None
    tables = [] if key is None else operands.mask.tables
    captured = [table.views[0].view(torch.uint8) for table in tables if table.views]
    entry = _ENTRIES.pop(key, None)
    if entry is None or entry.uses == USES_OF_A_SNAPSHOT:
        # An ordinary tensor serves both inside and outside inference mode.
        with torch.inference_mode(False), torch.no_grad():
            entry = _new_entry(operands, find_kinds(operands), both_ways, captured)
        chosen = entry.exact
    else:
        chosen = _checked(entry, captured)
    if key is not None:
        _keep(key, entry)
    # Laid out alike whether kept or not, or Dynamo would compile again while a graph is being captured.
    parts = chosen.split([shape.numel() for shape in entry.shapes])
    fields = [part.view(shape).detach() for part, shape in zip(parts, entry.shapes, strict=True)]
    return [BlockLists(*fields[start : start + 4]) for start in range(0, len(fields), 4)]


def _key(operands: Operands, both_ways: bool) -> Hashable | None:
    """None where nothing may be kept."""
    mask, known = operands.mask, operands.sparsity
    assert mask is not None and known is not None
    if known.band is None or known.has_grid:
        return None
    captured = known.captured
    # An inference tensor has no version, and cautious lists sum in another order.
    if captured and (known.deterministic or any(tensor.is_inference() for tensor in captured)):
        return None
    if sum(table.views[0].nbytes for table in mask.tables if table.views) > MAX_SNAPSHOT_BYTES:
        return None
    if (place := constants.place_of(operands.q.device)) is None:
        return None
    identities = tuple(
        (StorageWeakRef(t.untyped_storage()), version_of(t), t.storage_offset(), t.shape, t.stride()) for t in captured
    )
    return place, mask.program, known.band, operands.q.shape[:2], both_ways, identities


def _new_entry(operands: Operands, kinds: Tensor, both_ways: bool, captured: Sequence[Tensor]) -> _Entry:
    def fields_of(kinds: Tensor) -> list[Tensor]:
        return [field for lists in sparsity.lists_of(kinds, both_ways) for field in lists]

    def joined(fields: list[Tensor]) -> Tensor:
        return torch.cat([field.view(-1) for field in fields])

    fields = fields_of(kinds)
    cautious = joined(fields_of(sparsity.cautious_kinds(operands).expand_as(kinds))) if captured else None
    return _Entry([field.shape for field in fields], joined(fields), cautious, [tensor.clone() for tensor in captured])


def _checked(entry: _Entry, captured: Sequence[Tensor]) -> Tensor:
    chosen = entry.exact
    if entry.cautious is not None:
        entry.uses += 1
        for now, then in zip(captured, entry.snapshots, strict=True):
            chosen = torch.where((now == then).all(), chosen, entry.cautious)
    return chosen


def _keep(key: Hashable, entry: _Entry) -> None:
    if entry.nbytes <= MAX_BYTES:
        _ENTRIES[key] = entry
    while len(_ENTRIES) > MAX_ENTRIES or sum(kept.nbytes for kept in _ENTRIES.values()) > MAX_BYTES:
        _ENTRIES.popitem(last=False)
