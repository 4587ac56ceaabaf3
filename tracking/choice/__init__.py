"""Turns a user's names into cases and variants. A typo is reported at once, before torch is loaded."""

import argparse
import fnmatch
import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.harness import kernels, sets
from benchmarks.harness.cases import CASES, Case, Pass, case_named
from benchmarks.harness.sets import DEFAULT, LISTED_VARIANTS, suite_for
from tracking import SetupError, options
from tracking.analysis.variants import is_ours
from tracking.choice import case_files
from tracking.files import ROOT
from tracking.git import PACKAGE
from tracking.runner import checkout
from tracking.runner.fork_server import Command
from tracking.runner.interpreter import Interpreter
from tracking.runner.points import benchmarks_of, in_set
from tracking.text import say

# By option. asv takes no option of a plugin's, so it reads these.
VARIABLES = {name: f"ATTNKERN_BENCH_{name.upper()}" for name in ("cases", "variants", "passes")}
CASE_HELP = "a case's name or pattern, a shape, a model's config.json, or a file from attnkern.record"
_FIND_KERNEL = """
import pkgutil, sys
if not callable(pkgutil.resolve_name(sys.argv[1])):
    sys.exit("it is not a function")
print(sys.modules[sys.argv[2]].__file__ or sys.argv[2])
"""

Points = dict[str, frozenset[sets.Point]]  # by suite


def cases_named(names: Sequence[str], passes: Sequence[Pass], device: Callable[[], str]) -> dict[str, list[Pass]]:
    """Each case with its passes: those given, or else those that its file names, or else the forward pass."""
    found: dict[str, list[Pass]] = {}
    for name in names:
        if case_files.is_file(name):
            calls = case_files.read(name, device)
            # A model has calls of every kind, so a pass narrows them.
            calls = [(case, pass_) for case, own in calls for pass_ in passes or [own] if _has_pass(case, pass_)]
            if not calls:
                raise SetupError(f"no call of {name} has the {sets.PASS_NAMES[passes[0]]} pass")
        else:
            calls = [(case, pass_) for case in _matching(name) for pass_ in passes or [Pass.FORWARD]]
        for case, pass_ in calls:
            found[case] = list(dict.fromkeys([*found.get(case, ()), pass_]))
    return found


def _matching(name: str) -> list[str]:
    if found := fnmatch.filter(CASES, name):
        return found
    try:
        case_named(name)
    except ValueError as error:
        raise SetupError(str(error)) from None
    return [name]


def _has_pass(case: str, pass_: Pass) -> bool:
    try:
        return bool(suite_for(case, pass_, "cpu"))
    except ValueError:
        return False


def suites_of(
    case: str, passes: Sequence[Pass], device: str, refuse: Callable[[str], None] = lambda _: None
) -> list[str]:
    """For those of the passes that the case has, of which there must be one."""
    suites, refusals = [], []
    for pass_ in passes:
        try:
            suites.append(suite_for(case, pass_, device))
        except ValueError as error:
            refusals.append(str(error))
    if not suites:
        raise SetupError(refusals[0])
    for refusal in refusals:
        refuse(refusal)
    return suites


def variants_named(names: Sequence[str]) -> list[str]:
    known = sorted({*kernels.PEERS, *LISTED_VARIANTS, *outside_kernels()})
    for name in names:
        if name not in known and not _is_backend(name):
            raise options.unknown("variant or peer", name, known)
    return list(dict.fromkeys(names))


def _is_backend(name: str) -> bool:
    """A variant needs only its row there, and need be on no suite's axis."""
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / PACKAGE).rglob("backends.py"))
    return bool(kernels.VARIANT_NAME.fullmatch(name)) and any(f'"{name}"' in source for source in sources)


def usual_variants(case_name: str, device: str) -> tuple[str, ...]:
    case = case_named(case_name)
    if isinstance(case, Case) and (case.mod or case.blocks):
        return DEFAULT, "flex"
    if device == "cpu":
        return DEFAULT, "sdpa"
    if case.chosen is not None:
        return DEFAULT, "flash_mla", *(["efficient"] if isinstance(case, Case) else [])
    if isinstance(case, Case) and (case.bias or case.padding or case.dtype == "float32"):
        return DEFAULT, "cudnn", "efficient"
    if isinstance(case, Case):
        return (DEFAULT, "efficient", "flex") if max(case.dim, case.dim_v) > 256 else (DEFAULT, "cudnn", "fa2")
    if case.latent:
        return DEFAULT, "fa3", "flash_mla"
    return (DEFAULT, "fa3") if case.page_size else (DEFAULT, "cudnn", "fa2", "fa3")


def add_kernels(parser: argparse.ArgumentParser) -> None:
    text = "also your own function(q, k, v, **options), under that name; may be repeated"
    parser.add_argument("--kernel", action="append", default=[], metavar="NAME=MODULE:FUNCTION", help=text)


def outside_kernels(given: Sequence[str] = ()) -> list[str]:
    """The names of the outside kernels. Those that are given replace the variable's, for the workers too."""
    if given:
        os.environ[kernels.KERNELS_VARIABLE] = ",".join(given)
    try:
        names = list(kernels.outside())
    except ValueError as error:
        raise SetupError(str(error)) from None
    if taken := sorted({*kernels.PEERS, *LISTED_VARIANTS}.intersection(names)):
        raise SetupError(f"{taken[0]!r} is a variant or peer already; give your kernel another name")
    return names


def check_kernels(python: Interpreter, *, at_commits: bool) -> None:
    """Once, or every point would fail in a worker of its own, and be stored as a failure."""
    for name, function in kernels.outside().items():
        command = ["-c", _FIND_KERNEL, function, module := kernels.top_module(name)]
        done = python.server.run(Command(command, python.environment(ROOT)))
        if done.returncode:
            reason = "".join(done.stderr.strip().splitlines()[-1:]) or f"exit status {done.returncode}"
            hint = ". Put it in this repository, or on PYTHONPATH" * (f"No module named {module!r}" in reason)
            raise SetupError(f"cannot load the kernel {name}={function}: {reason}{hint}")
        if at_commits and module not in checkout.measured_modules():
            say(f"{name} is not taken from the commits, so each runs {done.stdout.splitlines()[-1]} as it is now.")


def timed_with(points: Points, variants: Sequence[str]) -> Points:
    """Those variants on each case on which one of ours is timed."""
    return {
        suite: sets.cross({case for case, variant in held if is_ours(suite, variant)}, variants)
        for suite, held in points.items()
        if held and variants and f"{suite}.track_seconds" in benchmarks_of(suite)
    }


def joined(first: Points, second: Points) -> Points:
    return {suite: first.get(suite, frozenset()) | second.get(suite, frozenset()) for suite in first | second}


class Own(NamedTuple):
    """What the gate and `asv run` measure in place of a set, or beside it."""

    cases: tuple[str, ...] = ()  # as they were typed. They replace the set's
    variants: tuple[str, ...] = ()  # which replace the set's, or the usual ones
    passes: tuple[Pass, ...] = ()
    kernels: tuple[str, ...] = ()  # which are added

    @property
    def keeps_set(self) -> bool:
        return not (self.cases or self.variants or self.passes)


ONLY_THE_SET = Own()


def add_own(parser: argparse.ArgumentParser) -> None:
    many = functools.partial(parser.add_argument, nargs="+", action="extend", default=[])
    many("--cases", "--shapes", metavar="CASE", help=f"in place of the set's: {CASE_HELP}")
    many("--variants", metavar="NAME", help="in place of the set's, or of the default variant and its peers")
    options.add_passes(parser, default="those of the set or file, or forward")
    add_kernels(parser)


def chosen_own(given: argparse.Namespace | None = None) -> Own:
    """From the variables, after the options of `add_own` have set them."""
    for option, variable in VARIABLES.items():
        if values := getattr(given, option, None):
            os.environ[variable] = ",".join(options.listed(values))
    names = outside_kernels(given.kernel if given else ())
    cases, variants, passes = (options.listed(filter(None, [os.environ.get(name)])) for name in VARIABLES.values())
    for name in cases:
        if not case_files.is_file(name):
            _matching(name)
    return Own(tuple(cases), tuple(variants_named(variants)), tuple(options.passes_named(passes)), tuple(names))


@functools.cache
def points(own: Own, set_name: str, device: str) -> Points:
    if own.cases:
        found: Points = {}
        for case, passes in cases_named(own.cases, own.passes, lambda: device).items():
            labels = sets.cross([case], [*(own.variants or usual_variants(case, device)), *own.kernels])
            found = joined(found, dict.fromkeys(suites_of(case, passes, device, say), labels))
        return found
    held = in_set(set_name, device)
    held = {suite: held[suite] for suite, grid in sets.GRIDS.items() if grid.pass_ in (own.passes or Pass)}
    return joined({} if own.variants else held, timed_with(held, [*own.variants, *own.kernels]))
