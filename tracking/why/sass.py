"""Reads nvdisasm's listing, and finds the loops in which a kernel's warps spend their time."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import networkx

Place = tuple[str, int]  # a file and a line

_LINE = re.compile(
    r'//## File "(?P<file>.*?)", line (?P<line>\d+)'
    r"|^(?P<label>\.L\w+):"
    r"|/\*[0-9a-f]{4,}\*/\s+(?P<predicate>@\S+)?\s*(?P<opcode>[A-Z][\w.]*)(?P<operands>.*?);\s*/\* 0x\w+ \*/"
    r"\s*/\* 0x(?P<high>\w+) \*/",
    re.MULTILINE,
)
# The upper word of an instruction holds, in these four bits, the cycles before its warp may issue again.
_STALL_SHIFT, _STALL_MASK = 41, 0xF
# What makes a loop worth a look, from the most telling down.
KINDS = {
    "MMA": re.compile(r"[A-Z]*MMA$"),
    "copy": re.compile(r"UTMA(LDG|STG|REDG)$|UBLK(CP|RED)$|LDGSTS$"),
    "memory": re.compile(r"(LDG|STG|REDG?)$"),
}


class Instruction(NamedTuple):
    opcode: str  # with its modifiers, as in "MUFU.EX2"
    operands: str
    predicate: str  # as in "@!P0", or ""
    stall: int
    place: Place

    @property
    def name(self) -> str:
        """What it counts as in a mix. ptxas moves registers on whichever pipe is free."""
        parts = self.opcode.split(".")
        return "MOV" if "MOV" in parts else ".".join(parts[: 2 if parts[0] in ("BAR", "WARPGROUP") else 1])


class Loop(NamedTuple):
    kind: str  # one of KINDS, or "" for a kernel that has no such loop
    place: Place  # of the branch that closes it
    always: list[Instruction]  # the shortest iteration that does all the work, in the order in which it runs
    sometimes: list[Instruction]  # the rest of the body, such as a mask for blocks on an edge
    around: list[Instruction]  # what the loops around it add: once a tile, in a persistent kernel


class _Nest(NamedTuple):
    blocks: set[int]
    back_edges: list[tuple[int, int]]
    inner: list["_Nest"]


def parse(listing: str) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions, and the index of each label."""
    instructions: list[Instruction] = []
    labels, place = {}, ("", 0)
    for found in _LINE.finditer(listing):
        if found["file"] is not None:
            place = found["file"], int(found["line"])
        elif found["label"]:
            labels[found["label"]] = len(instructions)
        else:
            stall = int(found["high"], 16) >> _STALL_SHIFT & _STALL_MASK
            instructions.append(
                Instruction(found["opcode"], found["operands"].strip(), found["predicate"] or "", stall, place)
            )
    return instructions, labels


def hot_loops(listing: str) -> list[Loop]:
    """In the order of the code: each warp role has its own. A kernel without any counts as one loop."""
    instructions, labels = parse(listing)
    graph = _flow_graph(instructions, labels)
    loops = [loop for nest in _roles(graph, _nests(graph)) for loop in _hottest(graph, nest)]
    # Beside MMAs, a plain loop over memory is a search of the schedule or the like.
    if any(loop.kind == "MMA" for loop in loops):
        loops = [loop for loop in loops if loop.kind != "memory"]
    return loops or [Loop("", ("", 0), _code(graph, sorted(graph)), [], [])]


def _flow_graph(instructions: list[Instruction], labels: dict[str, int]) -> networkx.DiGraph:
    """A node is a basic block, under the index of its first instruction."""
    ends = (index + 1 for index, each in enumerate(instructions) if each.name in ("BRA", "BRX", "EXIT", "RET"))
    graph = networkx.DiGraph()
    for start, end in itertools.pairwise(sorted({0, *labels.values(), *ends, len(instructions)})):
        last = instructions[end - 1]
        graph.add_node(start, code=instructions[start:end])
        if last.name in ("BRA", "BRX"):
            graph.add_edges_from((start, labels[label]) for label in re.findall(r"\.L\w+", last.operands))
        # A branch may have its condition among its operands.
        is_conditional = bool(last.predicate) or (last.name == "BRA" and not last.operands.startswith("`"))
        if end < len(instructions) and (is_conditional or last.name not in ("BRA", "BRX", "EXIT", "RET")):
            graph.add_edge(start, end)
    return graph.subgraph({0} | networkx.descendants(graph, 0)).copy()


def _nests(graph: networkx.DiGraph, among: Iterable[int] | None = None) -> list[_Nest]:
    """Takes each loop's back edges out of the graph, which leaves it without cycles."""
    nests = []
    for blocks in sorted(networkx.strongly_connected_components(graph.subgraph(among or graph)), key=min):
        entries = [block for block in blocks if set(graph.predecessors(block)) - blocks]
        header = min(entries or blocks)
        if back_edges := sorted((block, header) for block in graph.predecessors(header) if block in blocks):
            graph.remove_edges_from(back_edges)
            nests.append(_Nest(blocks, back_edges, _nests(graph, blocks)))
    return nests


def _roles(graph: networkx.DiGraph, nests: list[_Nest]) -> Iterator[_Nest]:
    """Triton's spare warps wait for their role in a loop, which therefore encloses every role but the first."""
    for nest in nests:
        if any(each.name == "USETMAXREG" for each in _code(graph, nest.blocks)):
            yield from _roles(graph, nest.inner)
        else:
            yield nest


def _hottest(graph: networkx.DiGraph, role: _Nest) -> list[Loop]:
    """The innermost loops that do the most telling kind of work."""
    kind = next((kind for kind in KINDS if _work(graph, role.blocks, kind)), None)

    def innermost(nest: _Nest, kind: str) -> list[_Nest]:
        working = [inner for inner in nest.inner if _work(graph, inner.blocks, kind)]
        return [found for inner in working for found in innermost(inner, kind)] or [nest]

    if kind is None:
        return []
    nests = innermost(role, kind)
    around = _code(graph, sorted(role.blocks.difference(*(nest.blocks for nest in nests))))
    return [_loop(graph, nest, kind, around) for nest in nests]


def _loop(graph: networkx.DiGraph, nest: _Nest, kind: str, around: list[Instruction]) -> Loop:
    # By block: the best path from the header, as its work negated, its length and its blocks.
    best: dict[int, tuple[int, int, list[int]]] = {}
    body = graph.subgraph(nest.blocks)
    for block in networkx.topological_sort(body):
        work, length, path = min((best[before] for before in body.predecessors(block)), default=(0, 0, []))
        best[block] = work - _work(graph, [block], kind), length + len(_code(graph, [block])), [*path, block]
    path = min(best[latch] for latch, _ in nest.back_edges)[2]
    always = _code(graph, path)
    return Loop(kind, always[-1].place, always, _code(graph, sorted(nest.blocks.difference(path))), around)


def _work(graph: networkx.DiGraph, blocks: Iterable[int], kind: str) -> int:
    return sum(bool(KINDS[kind].match(each.name)) for each in _code(graph, blocks))


def _code(graph: networkx.DiGraph, blocks: Iterable[int]) -> list[Instruction]:
    return [each for block in blocks for each in graph.nodes[block]["code"]]
