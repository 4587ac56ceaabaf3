"""Steps are laid at the commits that can have made them, and results follow the package through rewritten history."""

import pytest

from tests.tracking.synthetic import HOPPER, RATIO, Project
from tracking.analysis import blame, regressions, series
from tracking.results import history, result_file


def blamed(project):
    """Each change's verdict, its suspects as indices of commits, and its differences."""
    found = project.load()
    (runs,), known = found.series.values(), series.read_suites(found.benchmarks)
    by_point = series.gather(runs, known)
    changes = (change for change in regressions.ranked(by_point, known) if change.key == HOPPER)
    blames = ((change.shift.verdict, blame.of(change, by_point[HOPPER], runs, found)) for change in changes)
    return [
        (verdict, [project.hashes.index(found.commits[at].hash) for at in suspects], differences)
        for verdict, (suspects, differences) in blames
    ]


@pytest.mark.parametrize(
    ("packages", "verdict", "suspects"), [("aabbb", "real", [2]), ("abbcc", "real", [1, 3]), ("abbaa", "noise", [])]
)
def test_without_fingerprints_the_package_is_the_evidence(tmp_path, packages, verdict, suspects):
    project = Project(tmp_path, packages)
    project.store([0, 4], slower_from=4)
    assert blamed(project) == [(verdict, suspects, [])]


def test_a_step_between_equal_launches_is_noise_and_one_between_others_names_the_setting(tmp_path):
    project = Project(tmp_path, "abcd")
    project.store(slower_from=2, blocks=[128, 128, 128, 128])
    assert blamed(project) == [("noise", [], [])]

    project.store(slower_from=2, blocks=[128, 128, 64, 64])
    ((verdict, suspects, differences),) = blamed(project)
    assert (verdict, suspects, differences[0]) == ("real", [2], ("forward", "BLOCK_N", 128, 64))


def test_carried_values_are_no_samples(tmp_path):
    """Twenty copies of each of two values would make any gap between them a sure step."""
    project = Project(tmp_path, "a" * 20 + "b" * 20)
    first, last = project.store([0, 39], noise=0.03)
    for result, value in ((first, 1.0), (last, 1.04)):
        result.rows[RATIO].put(HOPPER[1:], result_file.Reading.of_samples([0.95 * value, 1.05 * value] * 5))
    project.carry(first, range(20))
    project.carry(last, range(20, 40))
    assert blamed(project) == []


def test_a_value_carried_from_a_later_commit_puts_the_step_where_the_package_changed(tmp_path):
    project = Project(tmp_path, "aabbb")
    first, last = project.store([1, 4], slower_from=4)
    project.carry(first, [0])
    project.carry(last, [2, 3])
    assert blamed(project) == [("real", [2], [])]


@pytest.mark.parametrize("rewrite", ["amend", "rebase", "squash", "merge"])
def test_results_follow_the_package(tmp_path, rewrite):
    project = Project(tmp_path, "abc")
    *_, tip = project.store(slower_from=2, blocks=[128, 128, 64])
    if rewrite == "amend":
        project.git("commit", "--amend", "--message=Reworded")
    else:
        project.git("checkout", "--quiet", "-b", "other", project.hashes[0])
        project.git("commit", "--allow-empty", "--message=Elsewhere")
        if rewrite == "rebase":
            project.git("rebase", "--quiet", "other", "main")
        elif rewrite == "squash":
            project.commit("c")
        else:
            project.git("merge", "--no-ff", "--message=Merge", "main")
    project.hashes.append(head := project.git("rev-parse", "HEAD"))

    found = project.load()
    reading = found.results[-1].readings[RATIO][HOPPER[1:]]
    assert (found.results[-1].commit, reading.carried_from) == (head, tip.commit)
    assert reading.value == tip.readings[RATIO][HOPPER[1:]].value
    assert len(found.off_branch) == (rewrite in ("squash", "merge"))
    ((_, suspects, differences),) = blamed(project)
    assert (suspects, differences[0].what) == ([project.hashes.index(head)], "BLOCK_N")


def test_a_file_knows_its_package_where_git_has_lost_its_commit_and_fills_only_gaps(tmp_path):
    project = Project(tmp_path, "aa")
    (own,), (lost,) = project.store([0]), project.store([1], set_name="large")
    lost.package = project.git("rev-parse", "HEAD:attnkern")
    lost.header["commit_hash"] = "f" * 40
    lost.write(lost.path)
    lost.write_notes(lost.path)
    project.git("reset", "--quiet", "HEAD~")

    (result,) = project.load().results
    assert result.readings[RATIO].keys() == lost.readings[RATIO].keys() > own.readings[RATIO].keys()
    for point, reading in result.readings[RATIO].items():
        assert reading == own.readings[RATIO].get(point, lost.readings[RATIO][point].carried("f" * 40))


def test_each_branch_has_its_own_line_and_tags(tmp_path):
    project = Project(tmp_path, "ab")
    project.git("checkout", "--quiet", "-b", "feature", project.hashes[0])
    project.commit("c")
    project.store()
    project.git("tag", "light", project.hashes[0])
    project.git("tag", "--annotate", "--message=One", "v1", project.hashes[1])

    main, feature = history.load_branches(tmp_path, None, ["main", "feature"]).values()
    assert [result.commit for result in main.results] == project.hashes[:2]
    assert [result.commit for result in feature.results] == project.hashes[::2]
    assert main.tags == {project.hashes[0]: ["light"], project.hashes[1]: ["v1"]}
    assert (feature.branch, feature.tags, feature.off_branch) == ("feature", {project.hashes[0]: ["light"]}, [])
    assert len(history.load(tmp_path, branch="main").off_branch) == 1
