"""Finds a mod that only reads a dense tensor: a bias, or a boolean mask."""

from torch import Tensor

from attnkern.mods.ir.program import Program
from attnkern.problem import Problem

# The inputs that may index each axis. Outside a cache a query's row is its index.
_INDICES = (("b",), ("h",), ("row", "q_idx"), ("kv_idx",))


def dense_mod(problem: Problem) -> Tensor | None:
    """A view of that tensor with four axes, if reading it is all that the call's mods do."""
    if (mods := problem.mods) is None or mods.grid is not None:
        return None
    if mods.mask is None:
        found = added_bias(problem)
    else:
        found = _dense_load(problem, mods.mask, mods.mask.results[0]) if mods.score is None else None
    return None if found is None else found[1]


def added_bias(problem: Problem) -> tuple[int, Tensor] | None:
    """The slot of the tensor, and a view of it with four axes, if the score function does nothing but add it."""
    if problem.mods is None or (score := problem.mods.score) is None:
        return None
    op, _, operands, _ = score.steps[score.results[0]]
    terms = [index for index in operands if score.steps[index].op != "score"]
    if op != "add" or len(terms) != 1:
        return None
    term = score.steps[terms[0]]
    return _dense_load(problem, score, term.operands[0] if term.op == "cast" else terms[0])


def _dense_load(problem: Problem, program: Program, index: int) -> tuple[int, Tensor] | None:
    op, _, operands, constant = program.steps[index]
    if op != "load" or len(operands) > len(_INDICES) or problem.is_packed or problem.is_cached:
        return None
    assert problem.mods is not None
    slot, missing = int(constant or 0), len(_INDICES) - len(operands)
    tensor = problem.mods.tensors[slot][(None,) * missing + (...,)]
    sizes = (problem.batch, problem.heads, problem.seq_q, problem.seq_k)
    axes = zip(operands, tensor.shape[missing:], sizes[missing:], _INDICES[missing:], strict=True)
    is_dense = all(own == 1 or (own == size and program.steps[x].op in names) for x, own, size, names in axes)
    return (slot, tensor) if is_dense and tensor.shape[3] == problem.seq_k else None
