"""Files as people save them: the same data as a clean file, or a message with the cause and the line."""

import json

import pytest

from reach_mq.manifest.document import Document, InvalidFile
from reach_mq.manifest.model import Manifest
from reach_mq.manifest.reader import MAX_BYTES
from reach_mq.manifest.schemas import json_schema

CLEAN = """\
name: stock
version: 1.10
description: |
  查库存。
  Counts units.
examples: [no, 007, 1.50, 12:30, 2026-01-02, 有货吗]
route_key: stock.lookup
input_schema:
  货号: {type: string, required: yes, enum: [007, 1.10, 42, off], default: 1.10}
"""


@pytest.fixture
def read(tmp_path):
    def read(content, name="agent.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Document.read(path)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        f"---\n{CLEAN}\n\n---\n",
        CLEAN.rstrip() + "\t# x",
    ],
    ids=["clean", "bom", "crlf", "markers", "tab-before-comment"],
)
def test_words_stay_as_they_were_written(read, saved):
    manifest = read(saved).validate(Manifest)
    assert manifest.version == "1.10"
    assert manifest.description == "查库存。\nCounts units.\n"
    assert manifest.examples == ["no", "007", "1.50", "12:30", "2026-01-02", "有货吗"]
    assert manifest.input_schema == {
        "type": "object",
        "properties": {"货号": {"type": "string", "enum": ["007", "1.10", "42", "off"], "default": "1.10"}},
        "required": ["货号"],
    }


def test_numbers_constants_and_keys(read):
    data = read("{a: [1, -2.5, 1e3, true, FALSE, null, ~, '1', !!str 2, 1e999], 1: x, no: y}").data
    assert data == {"a": [1, -2.5, 1000.0, True, False, None, None, "1", "2", "1e999"], "1": "x", "no": "y"}


@pytest.mark.parametrize("options", [{}, {"indent": "\t"}, {"separators": (",", ":"), "ensure_ascii": False}])
def test_json_reads_as_json_does(read, options):
    data = {"a": ["退货 😀", "\\ud83d\\ude00", "a/b\n\t", "no"], "b": {"c": 1e-7, "d": None, "e": []}}
    assert read("\ufeff" + json.dumps(data, **options), "agent.json").data == data


def test_anchors_and_merges(read):
    data = read("a: &base {x: 1, y: [2]}\nb: {x: 3, <<: *base}\nc: *base").data
    assert data["b"] == {"x": 3, "y": [2]}
    assert data["c"] == data["a"] == {"x": 1, "y": [2]}


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)
REFUSALS = {
    "duplicate": ("a.yaml", "name: a\nx: 1\nname: b", "a.yaml:3:1: error: Duplicate key `name`: line 1"),
    "duplicate-json": ("a.json", '{"a": {"k": 1,\n"k": 2}}', "a.json:2:1: error: Duplicate key `k`"),
    "gbk": ("a.yaml", "name: a\ndescription: 库存".encode("gbk"), "a.yaml:2:1: error: The file is not UTF-8"),
    "utf-16": ("a.yaml", "name: a".encode("utf-16"), "Save it as UTF-8"),
    "tab": ("a.yaml", "a:\n\tb: 1", "Indent with plain spaces"),
    "wide-colon": ("a.yaml", "name: a\nversion：1\nx: 2", "not the full-width `：`"),
    "control": ("a.yaml", "a: 库存库存\nb: \x07", "a.yaml:2:1: error: The control character U+0007"),
    "two-documents": ("a.yaml", "a: 1\n---\nb: 2", "a.yaml:3:1: error: A second document"),
    "tag": ("a.yaml", "a: !!python/name:os.getcwd ''", "is not supported"),
    "bad-json": ("a.json", '{"a": None}', "a.json:1:7: error: This is not valid JSON"),
    "fence": ("a.yaml", "```yaml\nname: a\n```", "Remove the Markdown fence"),
    "no-break-space": ("a.yaml", "name:\xa0a\nversion: 1", "not a no-break or wide one"),
    "trailing-comma": ("a.json", '{\n\t"a": 1,\n}', "Remove the comma"),
    "template": ("a.yaml", "a: {{ payload.x }}", "A key must be text"),
    "alias-bomb": ("a.yaml", BOMB, "with its aliases expanded it passes the limit"),
    "text-bomb": ("a.yaml", f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]", "with its aliases expanded"),
    "own-alias": ("a.yaml", "a: &a [*a]", "No finished `&a`"),
    "deep": ("a.yaml", "[" * 100_000, "nested deeper than the limit of 40"),
    "deep-json": ("a.json", "[" * 100_000 + "]" * 100_000, "nested deeper than the limit of 40"),
    "large": ("a.yaml", "#" * (MAX_BYTES + 1), "larger than the limit of 1 MiB"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_names_the_cause(read, case):
    name, content, message = REFUSALS[case]
    with pytest.raises(InvalidFile) as refusal:
        read(content, name)
    assert message in str(refusal.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(InvalidFile, match=r"nowhere\.yaml: error: Cannot read the file: No such file"):
        Document.read(tmp_path / "nowhere.yaml")


def test_an_empty_key_in_a_field_is_unknown():
    with pytest.raises(ValueError, match="Unknown key `` in the field `sku`"):
        json_schema({"sku": {"": "string"}})
