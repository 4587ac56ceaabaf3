"""Tables of the benchmarks: their cases, suites and sets, and what counts as a change."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

from benchmarks.harness import cases
from benchmarks.harness.cases import cache, grammar, key_indices, mods, prefill, serving
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.cases.dense import Case
from benchmarks.harness.cases.dtypes import DTYPES
from benchmarks.harness.cases.limits import LIMITS, Matmul
from benchmarks.harness.sets import GRIDS, PASS_NAMES, SET_NAMES
from docs.tables import code, distinct, table
from tracking.analysis import rules, series
from tracking.files import ROOT
from tracking.results import result_file

_MOST_LISTED = 14
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def shape_words() -> str:
    return f"\n```text\n{grammar.GRAMMAR}\n```\n"


def suites() -> str:
    rows = []
    for name, suite in series.read_suites(result_file.read_benchmarks(ROOT / "results")).items():
        grid = GRIDS[name]
        groups = distinct(f"`{_GROUP_OF.get(case, case)}`" for case in grid.cases)
        ratios = "; ".join(figure.label for figure in suite.figures if figure.kind == "ratio")
        others = ", ".join(figure.name for figure in suite.figures if figure.kind != "ratio")
        points = ", ".join(str(len(grid.points(set_name, grid.device))) for set_name in SET_NAMES)
        rows.append((code([name]), PASS_NAMES[grid.pass_], groups, code(grid.variants), ratios, others, points))
    header = ("Suite", "Pass", "Cases", "Variants and peers", "Ratios", "Other figures", f"Points in {code(SET_NAMES)}")
    return table(header, rows)


def default_set() -> str:
    rows = []
    for name, grid in GRIDS.items():
        by_variants = defaultdict(list)
        for case in grid.cases:
            if variants := tuple(variant for variant in grid.variants if (case, variant) in grid.default):
                by_variants[variants].append(case)
        rows += [(code([name]), code(names), code(variants)) for variants, names in by_variants.items()]
    return table(("Suite", "Cases", "Variants and peers"), rows)


def without_a_cache() -> str:
    return _families(Case)


def on_a_cache() -> str:
    return _families(CacheCase)


def measured_mods() -> str:
    rows = [
        (code([f"{prefix}-{name}"]), mod.mask or "", mod.score or "", str(mod.size or ""))
        for prefix, named in (("mod", mods.FLEX_MODS), ("custom", mods.CUSTOM_MASKS))
        for name, mod in named.items()
    ]
    return table(("Cases", "Mask", "Score function", "Window, prefix, side or cap"), rows)


def limits() -> str:
    def size(device: str, name: str) -> str:
        if (limit := LIMITS[device].get(name)) is None:
            return ""
        return f"Two squares of side {limit.side}" if isinstance(limit, Matmul) else f"{limit.bytes_moved >> 20} MiB"

    names = sorted({name for named in LIMITS.values() for name in named})
    return table(("Limit", "On a GPU", "On a CPU"), ((code([n]), size("cuda", n), size("cpu", n)) for n in names))


def floors() -> str:
    timed = [
        (kind.capitalize(), *(f"{100 * rules.STEP_FLOORS[device, kind]:g}%" for device in ("cuda", "cpu")))
        for kind in ("ratio", "time")
    ]
    exact = [(kind.capitalize(), *[f"{100 * floor:g}%"] * 2) for kind, floor in rules.EXACT_FLOORS.items()]
    return table(("Figure", "Floor on a GPU", "On a CPU"), [*timed, *exact, ("Any other", "0", "0")])


def _groups() -> dict[str, str]:
    """For each case, the name of the smallest public dictionary that holds it: the one to which a case is added."""
    found = {
        name: named
        for module in (cases, cache, prefill, serving, key_indices)
        for name, named in vars(module).items()
        if isinstance(named, dict) and not name.startswith("_") and named.keys() <= cases.CASES.keys()
    }
    by_size = sorted(found, key=lambda name: len(found[name]))
    return {case: next(name for name in by_size if case in found[name]) for case in cases.CASES}


_GROUP_OF = _groups()


def _families(kind: type) -> str:
    """A row for the cases of a group whose names have the same form."""
    families: dict[tuple[str, str, int], list[str]] = defaultdict(list)
    for name, case in cases.CASES.items():
        if isinstance(case, kind):
            first, *others = name.split("-")
            stem = "" if first in DTYPES else re.sub(r"\d.*", "", first)
            families[_GROUP_OF[name], stem, len(others) * (name not in serving.SERVING)].append(name)
    rows = []
    for (group, *_), names in families.items():
        columns = zip(*(_columns(cases.CASES[name]) for name in names), strict=True)
        cells = (_listed([value for values in column for value in values]) for column in columns)
        rows.append((code([group]), _pattern(names), str(len(names)), *cells))
    lengths = ("Queries", "Keys") if kind is CacheCase else ("Tokens",)
    return table(("Group", "Names", "Cases", "Batch", "Heads", "Head dims", *lengths, "Dtypes", "Options"), rows)


def _pattern(names: Sequence[str]) -> str:
    """As a shell would expand it, though not every combination need be a case."""
    cuts = min(name.count("-") for name in names)
    places = (list(dict.fromkeys(words)) for words in zip(*(name.split("-", cuts) for name in names), strict=True))
    return code(["-".join(words[0] if len(words) == 1 else f"{{{_listed(words)}}}" for words in places)])


def _listed(values: Sequence[object]) -> str:
    """Numbers are sorted, and a long run that doubles shows only how it begins and ends."""
    if not all(str(value).isdigit() for value in values):
        words = list(dict.fromkeys(values))
        return distinct(words if len(words) < _MOST_LISTED else [words[0], "…", words[-1]])
    numbers = sorted({int(str(value)) for value in values})
    if len(numbers) >= _MOST_LISTED:
        return f"{numbers[0]} to {numbers[-1]}"
    doubles = len(numbers) > 4 and all(2 * small == large for small, large in itertools.pairwise(numbers))
    return distinct([*numbers[:3], "…", numbers[-1]] if doubles else numbers)


def _columns(case: cases.AnyCase) -> list[Sequence[object]]:
    """The options are in the words of a shape, where those have one."""
    options: dict[str, object] = {"causal": case.causal}
    if isinstance(case, CacheCase):
        lengths, other_dtype = [case.queries, case.keys], case.cache_dtype
        options |= {"full": not case.causal, f"page{case.page_size}": case.page_size}
        options |= {"mla": case.latent, "qv": case.through_qv, "write": case.writes, f"window{case.left}": case.left}
    else:
        lengths, other_dtype = [(case.seq,)], case.out_dtype or case.dtype
        options |= {"full": not (case.causal or case.mod), f"window{case.left}": case.left, "mod": case.mod}
        options |= {f"softcap{case.softcap or 0:g}": case.softcap, f"cv{case.variation or 0:g}": case.variation}
        options |= {f"dropout {case.dropout_p}": case.dropout_p, f"pad={case.padding}": case.padding}
        options |= {name: getattr(case, name) for name in ("alibi", "bias", "sinks", "deterministic", "latent")}
        if case.blocks is not None:
            options["{2} blocks of {0}x{1}".format(*case.blocks)] = True
    options[f"top{case.chosen}"] = case.chosen
    heads, dims = distinct((case.heads, case.kv_heads), " on "), distinct((case.dim, case.dim_v), "/")
    dtypes = [_DTYPE_NAMES[dtype] for dtype in (case.dtype, other_dtype)]
    return [[case.batch], [heads], [dims], *lengths, dtypes, [word for word, is_on in options.items() if is_on]]
