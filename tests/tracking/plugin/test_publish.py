"""`asv publish` as a user runs it, on made-up results."""

import json
import os
import shutil
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.tracking.synthetic import CPU, GPU, Step, Synthetic

pytest.importorskip("asv")
pytest.importorskip("plotly")

SUITES = ["forward.Gpu", "backward.Gpu"]
SLOW, SUBJECT = 9, '<script>alert("&")</script> \x01]]>'
ATOM = "{http://www.w3.org/2005/Atom}"
# Runs asv, and sends it a signal as soon as the charts are drawn. A shell's background job starts with SIGINT ignored.
STOPPED = """
import os, signal, sys, asv.main, tracking.publish.charts
signal.signal(signal.SIGINT, signal.default_int_handler)
write, number = tracking.publish.charts.write, int(sys.argv.pop())
tracking.publish.charts.write = lambda *arguments: (write(*arguments), os.kill(os.getpid(), number))
asv.main.main()
"""


def publish(path, *arguments, status=0, python=("-m", "asv"), **variables):
    command = [sys.executable, *python, "publish", *map(str, arguments)]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=path, env=os.environ | variables, **options)
    assert done.returncode == status and "Traceback" not in done.stdout, done.stdout
    return done.stdout


def contents(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def load(path):
    return json.loads(path.read_bytes())


def status(path):
    return subprocess.check_output(["git", "status", "--short"], cwd=path, text=True)


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """Published, with its charts committed. The sixth commit was not measured, and the third on many more cases."""
    repository = Synthetic(tmp_path_factory.mktemp("origin"), 16, {SLOW: SUBJECT})
    steps = [Step(SLOW, "forward.Gpu", "headline-4096", "hopper", 1.2)]
    missing = {("forward.Gpu", "gqa-4096", "hopper"): ("failed", "a crash")}
    repository.measure([index for index in range(16) if index != 5], suites=SUITES, steps=steps, missing=missing)
    repository.measure([2], set_name="large", suites=SUITES)
    repository.measure([3, 4], device="cpu", suites=["forward.Cpu"], noise=0, torch="2.13.0")
    repository.git("tag", "v<1>", repository.hashes[4])
    repository.add_project()
    publish(repository.path, PYTHONHASHSEED="1", TZ="UTC0")
    repository.git("add", "--all")
    repository.git("commit", "--message=Add the charts")
    return repository


@pytest.fixture
def clone(origin, tmp_path):
    origin.git("clone", "--quiet", ".", path := tmp_path / "a clone")
    return path


def test_git_tracks_only_the_charts(origin):
    assert origin.git("ls-files", "html").split() == [
        f"html/charts/{name}.svg" for name in ("backward", "forward", "history")
    ]


def test_a_fresh_clone_gives_the_same_bytes_without_torch_and_stays_clean(origin, clone, tmp_path):
    for name in ("torch", "triton"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('publishing must not import this')")
    search_path = os.pathsep.join([str(tmp_path), *map(os.path.abspath, filter(None, sys.path))])
    publish(clone, PYTHONHASHSEED="2", TZ="EAST-9", LC_ALL="C", PYTHONPATH=search_path)
    assert contents(clone / "html") == contents(origin.path / "html")
    assert (clone / "html/dashboard.html").exists()
    assert not status(clone) and not (clone / ".asv").exists()


def test_the_site_holds_what_asv_alone_would_write(origin, clone):
    (clone / "stock.json").write_text(json.dumps(load(clone / "asv.conf.json") | {"plugins": [], "html_dir": "stock"}))
    publish(clone, "--config", "stock.json")
    ours, stock = origin.path / "html", clone / "stock"
    assert contents(ours).keys() >= contents(stock).keys()

    graphs = [path.relative_to(stock) for path in stock.glob("graphs/branch-HEAD/**/*.track_*.json")]
    assert len(graphs) == 11
    for graph in graphs:
        assert load(ours / graph) == load(stock / graph)
    found, expected = (sorted(load(site / "regressions.json")["regressions"]) for site in (ours, stock))
    assert len(found) == 2 and [row[:4] for row in found] == [row[:4] for row in expected]
    assert [row[6][0][:2] for row in found] == [row[6][0][:2] for row in expected] == [[None, SLOW]] * 2

    index, stock_index = load(ours / "index.json"), load(stock / "index.json")
    assert index.keys() == stock_index.keys()
    assert all(index[key] == stock_index[key] for key in ("params", "benchmarks", "machines", "pages"))
    assert index["revision_to_hash"].items() >= stock_index["revision_to_hash"].items()
    assert all(params in index["graph_param_list"] for params in stock_index["graph_param_list"])
    assert index["tags"] == {"v_1_": 4}
    assert all('href="dashboard.html"' in (ours / page).read_text() for page in ("index.html", "error.html"))


def test_a_thumbnail_does_not_jump_where_more_cases_were_measured(origin):
    levels = dict(load(origin.path / "html/graphs/summary/forward.Gpu.track_seconds.json"))
    assert levels[2] == pytest.approx(levels[1], rel=0.01)


def test_the_feed_names_the_commit_and_its_subject_stays_text(origin):
    entries = ElementTree.parse(origin.path / "html/regressions.xml").findall(f"{ATOM}entry")
    assert len(entries) == 2
    for entry in entries:
        content = ElementTree.fromstring(f"<p>{entry.findtext(f'{ATOM}content')}</p>")
        assert [element.tag for element in content] == ["a"]
        assert f"commit {origin.hashes[SLOW][:8]}: {SUBJECT.replace(chr(1), ' ')}" in content[0].tail


def test_damaged_files_are_named_skipped_and_left_as_they_are(origin, clone):
    directory = clone / "results" / GPU
    truncated, empty, notes = (
        next(directory.glob(f"{origin.hashes[index][:8]}*.{suffix}"))
        for index, suffix in ((1, "json"), (7, "json"), (8, "notes"))
    )
    damage = {truncated: truncated.read_bytes()[:999], empty: b"{}", notes: b"\xff", directory / "machine.json": b""}
    for path, text in (damage | {directory / "\x1b[2J.json": b"[]"}).items():
        path.write_bytes(text)
    before = contents(clone / "results")

    output = publish(clone, status=1)
    page = (clone / "html/dashboard.html").read_text(encoding="utf-8")
    assert all(output.count(path.name) == 1 and path.name in page for path in damage) and "\x1b[2J" not in output
    assert contents(clone / "results") == before
    (graph,) = clone.glob("html/graphs/branch-HEAD/**/forward.Gpu.track_ratio.json")
    assert {revision for revision, _ in load(graph)} == set(range(16)) - {1, 5, 7}


def test_a_publishing_that_stops_half_way_loses_nothing(origin, clone):
    publish(clone, signal.SIGKILL.value, python=("-c", STOPPED), status=-signal.SIGKILL)
    assert not status(clone)
    publish(clone)
    assert "Interrupted" in publish(clone, signal.SIGINT.value, python=("-c", STOPPED), status=1)
    assert contents(clone / "html") == contents(origin.path / "html")


def test_a_range_goes_to_another_directory_and_leaves_its_other_files(origin, clone, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "CNAME").write_text("mine")
    publish(clone, "--html-dir", elsewhere, f"{origin.hashes[9]}..HEAD")
    assert list(load(elsewhere / "index.json")["revision_to_hash"].values()) == origin.hashes[10:]
    assert contents(elsewhere / "charts") == contents(clone / "html/charts")
    assert (elsewhere / "CNAME").read_text() == "mine" and not (clone / "html/index.html").exists()


@pytest.mark.parametrize("name", ["html", "site"])
def test_publishing_removes_only_what_it_wrote(origin, clone, name):
    site, mine = clone / name, dict.fromkeys(("CNAME", "graphs/mine.txt", "charts/mine.svg", ".staging/mine"), b"mine")
    for path, text in mine.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_bytes(text)
    publish(clone, "--html-dir", name)
    assert contents(site) == contents(origin.path / "html") | mine

    # The CPU was measured only before this range. A list that names a file outside the site is not believed.
    with (site / ".published").open("a") as manifest:
        manifest.write("../asv.conf.json\n")
    publish(clone, "--html-dir", name, f"{origin.hashes[9]}..HEAD")
    assert contents(site).items() >= mine.items() and (clone / "asv.conf.json").exists()
    assert not list(site.glob(f"graphs/**/*{CPU}*")) and list(origin.path.glob(f"html/graphs/**/*{CPU}*"))


def test_a_page_of_the_users_is_not_replaced_but_an_earlier_site_is(origin, clone):
    (site := clone / "site").mkdir()
    (site / "index.html").write_text("mine")
    assert "would replace index.html" in publish(clone, "--html-dir", site, status=1)
    assert contents(site) == {"index.html": b"mine"}

    shutil.copytree(origin.path / "html", site, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
    publish(clone, "--html-dir", site)
    assert contents(site) == contents(origin.path / "html")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-o", "."], "a directory apart"), (["-o", "asv.conf.json"], "Cannot publish"), (["no..such"], "not a range")],
)
def test_a_bad_argument_is_named_and_harms_nothing(clone, arguments, message):
    assert message in publish(clone, *arguments, status=1)
    assert not status(clone)


def test_a_clone_without_any_measured_commit_publishes_and_stays_clean(origin, tmp_path):
    origin.git("clone", "--quiet", "--depth=1", origin.path.as_uri(), shallow := tmp_path / "shallow")
    assert publish(shallow).count("is not in this shallow clone") == 17
    assert load(shallow / "html/index.json")["revision_to_hash"] == {} and not status(shallow)
