"""The pins themselves: they tell a break from an addition, and recording never removes one."""

import pytest

from tests.release import pins, record

OLD = ["f: called", "f: a by keyword", "f: a required", "f: b default 1"]


@pytest.mark.parametrize(
    ("lines", "breaks", "additions"),
    [
        (OLD, [], []),
        ([*OLD[:3], "f: b default 2"], ["gone or changed: f: b default 1"], ["f: b default 2"]),
        ([*OLD, "f: c required"], ["newly demanded: f: c required"], []),
        ([*OLD, "g: c required"], [], ["g: c required"]),
        ([*OLD[:2], "f: a default 0", OLD[3]], [], ["f: a default 0"]),
    ],
)
def test_breaks_are_told_from_additions(lines, breaks, additions):
    assert pins.compare(set(OLD), lines) == (breaks, additions)


def test_a_loss_is_found_at_any_depth():
    assert pins.losses({"a": [{"b": 1, "c": None}]}, {"a": [{"b": 2}], "new": 0}) == [
        "$.a[0].b was 1 and is 2",
        "$.a[0].c is gone",
    ]


def test_recording_only_adds(monkeypatch, tmp_path):
    monkeypatch.setattr(pins, "RECORDED", tmp_path)
    assert not record.add_facts("api", OLD)
    assert not record.add_facts("api", ["g: called", *OLD])
    assert record.add_facts("api", ["h: called"])
    assert (tmp_path / pins.VERSION / "api.txt").read_text().splitlines() == [*OLD, "g: called"]
    for text in ("first", "second"):
        record.add_file("sample.json", text)
    assert (tmp_path / pins.VERSION / "sample.json").read_text() == "first"
