"""The names and schemas that a model is shown, and the arguments that it sends."""

import json
import re
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, TypeAdapter

from reach_mq.directory.tool_names import tool_names
from reach_mq.protocol import json_schema
from reach_mq.protocol.json_schema import alternatives, plain, target
from reach_mq.protocol.tool_schema import MAX_PARTS, decoded, shape_of, standalone
from reach_mq.server.mcp.tools import known_names

SEGMENTS = st.sampled_from(["a", "b", "a_b", "3d", "-", "_", "x" * 32, "x" * 33])
CAPABILITIES = st.sets(st.lists(SEGMENTS, min_size=1, max_size=3).map(".".join), max_size=12)


@given(CAPABILITIES)
def test_names_are_fit_for_every_provider_and_apart(capabilities):
    names = tool_names(capabilities)
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in names.values())
    assert len(set(names.values())) == len(capabilities)


@given(CAPABILITIES)
def test_a_tool_answers_to_its_name_and_to_the_one_that_the_first_release_gave_it(capabilities):
    known, flat = known_names(capabilities, True), [each.replace(".", "_") for each in capabilities]
    for capability, name in tool_names(capabilities).items():
        old = capability.replace(".", "_")
        assert known[name] == known[old if flat.count(old) == 1 else capability] == capability


def test_a_marked_name_outlasts_the_collision():
    names = tool_names(["a.b", "a_b", "text.slug"])
    assert names == {"a.b": "a_b_X0c0ee7e5", "a_b": "a_b", "text.slug": "text_slug"}
    assert known_names(["a.b"], True)[names["a.b"]] == "a.b"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    """Where pets live."""

    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    rooms: list["Home"] = []
    format: dict[str, Cat] = Field({}, description="A field that is named like a keyword.")
    pattern: dict = {"$id": "kept"}


def test_a_schema_stands_on_its_own_and_says_the_same():
    original = Home.model_json_schema()
    schema = standalone(original)
    assert original == Home.model_json_schema()
    assert schema["properties"].pop("pattern")["default"] == {"$id": "kept"}
    assert not re.search(r"\$ref|\$defs", json.dumps(schema))
    assert schema["properties"]["rooms"]["items"] == {
        "type": "object",
        "title": "Home",
        "description": "Where pets live.",
    }
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid({"pet": {"kind": "cat"}, "rooms": [{"pet": {"kind": "dog"}}]})
    assert not is_valid({"pet": {"kind": "cat", "lives": 10}})
    assert not is_valid({"pet": {"kind": "dog"}, "format": {"tom": {"kind": "dog"}}})


def test_models_that_double_at_every_level_stay_small():
    def level(number):
        below = {"$ref": f"#/$defs/{number + 1}"}
        return {"type": "object", "properties": {"left": below, "right": below}}

    schema = standalone({**level(-1), "$defs": {str(number): level(number) for number in range(60)}})
    assert 100 < json.dumps(schema).count("left") < MAX_PARTS
    assert schema["properties"]["left"] == schema["properties"]["right"]


def test_a_result_s_schema_keeps_only_types_and_fields():
    shape = shape_of(standalone(Home.model_json_schema()))
    assert list(shape["properties"]) == ["pet", "rooms", "format", "pattern"]
    assert shape["properties"]["pet"]["anyOf"][0]["properties"]["lives"] == {
        "title": "Lives",
        "type": "integer",
    }
    by_pattern = {"type": "object", "patternProperties": {"^a": {}}, "additionalProperties": False}
    assert shape_of(by_pattern) == {"type": "object"}


@pytest.mark.parametrize(
    ("kind", "sent", "read"),
    [
        (Dog, '{"kind": "dog"}', {"kind": "dog"}),
        (Dog | None, "null", None),
        (list[Dog], '[{"kind": "dog"}]', [{"kind": "dog"}]),
        (list[Dog], ['{"kind": "dog"}'], [{"kind": "dog"}]),
        (dict[str, list[int]], {"a": '["1", 2]'}, {"a": [1, 2]}),
        (Home, {"rooms": [{"pet": '{"kind": "dog"}'}]}, {"rooms": [{"pet": {"kind": "dog"}}]}),
        (float, "2", 2),
        (bool, "true", True),
        (Literal[1, 2], "2", 2),
    ],
)
def test_text_is_read_where_the_schema_takes_none(kind, sent, read):
    assert decoded(sent, TypeAdapter(kind).json_schema()) == read


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        (str, '{"kind": "dog"}'),
        (str | None, "null"),
        (Dog | str, '{"kind": "dog"}'),
        (object, "[1]"),
        (dict, {"a": "[1]"}),
        (tuple[str, int], ["1", 1]),
        (Literal["1", 2], "1"),
        (list[int] | list[str], ["1"]),
        (Dog, "[1]"),
        (Dog, "{broken"),
        (float, "NaN"),
    ],
)
def test_text_stays_where_there_is_doubt(kind, sent):
    assert decoded(sent, TypeAdapter(kind).json_schema()) == sent


KEYWORDS = st.sampled_from(
    ["$ref", "$defs", "$id", "anyOf", "allOf", "properties", "items", "type", "enum", "a"]
)
JUNK = st.recursive(
    st.sampled_from([None, True, 3, "#", "#/$defs/a", "#/anyOf/0", "#a", "object", "http://127.0.0.1:9/"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
)


@given(st.dictionaries(KEYWORDS, JUNK))
def test_a_schema_that_makes_no_sense_breaks_no_reader(schema):
    assert "$ref" not in shape_of(standalone(schema))
    assert all(isinstance(each, dict) for each in [plain(schema, schema), *alternatives(schema, schema)])
    assert decoded({"a": ["text"]}, schema) == {"a": ["text"]}


def test_a_reference_is_a_pointer_or_an_anchor():
    root = {"definitions": {"a/b": {"type": "integer"}}, "$defs": {"c": {"$anchor": "here", "type": "null"}}}
    assert target("#/definitions/a~1b", root) == {"type": "integer"}
    assert target("#here", root)["type"] == "null"


def test_a_recursive_union_is_looked_up_no_more_often_for_its_depth(monkeypatch):
    union = {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in "abc"]}
    kinds = {name: {"type": "object", "properties": {"of": dict(union)}} for name in "abc"}
    looked_up = []
    monkeypatch.setattr(json_schema, "target", lambda *given: looked_up.append(1) or target(*given))
    deep = '{"of":' * 9 + "{}" + "}" * 9
    assert decoded(deep, union | {"$defs": kinds}) == json.loads(deep)
    assert len(looked_up) == 12
