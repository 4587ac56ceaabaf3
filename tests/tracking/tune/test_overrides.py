"""The files that replace rows of the launch tables: reading them, and adding to them."""

import json
import re

import pytest
import torch

from attnkern.api.attention import problem_of
from attnkern.triton import split_kv
from attnkern.triton.config import overrides, tables
from attnkern.triton.runtime.launch import Card
from tests.support.settings import SM80, SM86, SM90
from tracking import files
from tracking.tune.rows import Row, as_objects, store

FORWARD, BACKWARD = Row("PORTABLE_OTHER", (128, 128), SM80), Row("BACKWARD_OTHER", (128, 128), SM80)


def _problem(dim=128, **options):
    return problem_of(*torch.zeros(3, 1, 8, 2, dim, dtype=torch.float16), **options)


def _portable(problem, capability):
    return tables.portable_settings(problem, Card(capability, 100), persistent=False)


def test_the_checked_in_files_can_be_read():
    paths = list(overrides.DIRECTORY.glob("*.json"))
    assert paths
    for path in paths:
        assert re.fullmatch(r"sm_[0-9]+\.json", path.name)
        assert overrides.read(path).keys() == json.loads(path.read_text()).keys()


def test_every_row_of_the_tables_is_allowed_in_a_file():
    for name, table in overrides.TABLES.items():
        for dims, settings in table.items():
            assert overrides.changed(settings, as_objects(settings), overrides.row_name(name, dims)) == settings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tuned, encoding):
    (tuned / "sm_80.json").write_text('{\r\n"PORTABLE_OTHER:128x128": {"settings": {"keys": 256}}}\r\n', encoding)
    assert _portable(_problem(), SM80).keys == 256


def test_an_entry_changes_its_own_fields_row_and_card(tuned):
    (tuned / "sm_80.json").write_text('{"PORTABLE_OTHER:128x128": {"settings": {"keys": 256}}}')
    assert _portable(_problem(), SM80) == FORWARD.untuned._replace(keys=256)
    assert _portable(_problem(), SM86) == FORWARD.untuned
    assert _portable(_problem(dim=64), SM80) == tables.PORTABLE_OTHER[64, 64]


@pytest.mark.parametrize("options", [{"dropout_p": 0.5}, {"mask_mod": lambda b, h, q, kv: q >= kv}], ids=list)
def test_what_the_sweep_does_not_try_keeps_the_table(tuned, options):
    store(FORWARD, FORWARD.untuned._replace(keys=256), {})
    assert _portable(_problem(**options), SM80).keys == FORWARD.untuned.keys


def test_a_file_with_a_retired_row_still_opens(tmp_path):
    path = tmp_path / "sm_80.json"
    path.write_text('{"BACKWARD_FLOAT32:256x256": {"settings": {}}, "BACKWARD_FLOAT32:64x64": {"settings": {}}}')
    assert list(overrides.read(path)) == ["BACKWARD_FLOAT32:64x64"]


def test_a_tuned_row_still_leaves_a_tile_for_each_sm_unsplit(tuned):
    row, card = Row("split.LARGE_UNCUT", (128, 128), SM90), Card(SM90, 2)
    store(row, row.untuned._replace(keys=32), {})
    q, cache = (torch.zeros(1, seq, 2, 128, dtype=torch.float16) for seq in (1, 512))
    problem = problem_of(q, cache, cache.clone(), cache_seqlens=torch.tensor([512], dtype=torch.int32))
    (launch,) = split_kv.plan_forward(problem, card).launches
    assert (launch.arguments["k"].block_rows, launch.programs) == (32, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"PORTABLE_OTHER:128x128": ', "line 1"),
        ("[]", "expected a JSON object"),
        ('{"PORTABLE_OTHER:12x128": {"settings": {}}}', "no table has the row 'PORTABLE_OTHER:12x128'"),
        ('{"PORTABLE_OTHER:128x128": {"keys": 64}}', 'has no "settings"'),
        ('{"PORTABLE_OTHER:128x128": {"settings": {"key": 64}}}', "the field 'key'; expected one of rows"),
        ('{"PORTABLE_OTHER:128x128": {"settings": {"keys": "64"}}}', 'keys is "64"'),
        ('{"PORTABLE_OTHER:128x128": {"settings": {"keys": true}}}', "keys is true"),
        ('{"BACKWARD_OTHER:128x128": {"settings": {"for_keys": {"rows": 0}}}}', "for_keys.rows is 0"),
        ('{"PORTABLE_OTHER:128x128": {"settings": {"keys": 100}}}', "keys is 100; expected one of 16, 32, 64"),
        ('{"PORTABLE_OTHER:128x128": {"settings": {"warps": 3}}}', "warps is 3; expected one of 1, 2, 4"),
        ('{"PORTABLE_OTHER:128x128": {"settings": {"stages": 0}}}', "stages is 0; expected at least 1"),
        ('{"split.SMALL:128x128": {"settings": {"rows": 8}}}', "rows is 8"),
        ('{"HOPPER:128x128": {"settings": {"producer_registers": 30}}}', "expected one of 24, 32, 40, ..., 256"),
        ('{"HOPPER_BACKWARD:128x128": {"settings": {"keys": 256}}}', "expected one of 64, 128."),
        ('{"HOPPER_BACKWARD:128x128": {"settings": {"columns": 64}}}', "columns is 64; expected one of 128, 192"),
    ],
)
def test_a_malformed_file_is_named_and_left_alone(tuned, text, message):
    (path := tuned / "sm_80.json").write_text(text)
    for use in (lambda: _portable(_problem(), SM80), lambda: store(FORWARD, FORWARD.untuned, {})):
        with pytest.raises(ValueError, match=f"sm_80.json.*{re.escape(message)}"):
            use()
    assert path.read_text() == text


def test_storing_keeps_the_other_rows(tuned):
    backward = BACKWARD.untuned._replace(for_keys=BACKWARD.untuned.for_keys._replace(stages=5))
    store(BACKWARD, backward, {"card": "one"})
    path = store(FORWARD, FORWARD.untuned._replace(keys=256), {"card": "another"})
    assert (BACKWARD.current, FORWARD.current.keys) == (backward, 256)
    store(FORWARD, FORWARD.untuned, {})
    assert {row: entry["card"] for row, entry in json.loads(path.read_text()).items()} == {BACKWARD.name: "one"}


def test_a_write_that_fails_leaves_the_file_whole(tuned, monkeypatch):
    path = store(FORWARD, FORWARD.untuned._replace(keys=256), {})
    before = path.read_text()

    def fail(descriptor):
        raise OSError("the disk is full")

    monkeypatch.setattr(files.os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        store(FORWARD, FORWARD.untuned._replace(keys=16), {})
    assert (list(tuned.iterdir()), path.read_text()) == ([path], before)
