"""No bytes can make the decoder raise, and what it accepts can be sent on."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reach_mq.protocol.codec import decode_request, encode
from reach_mq.protocol.messages import Request

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)
text = st.text(st.characters(exclude_categories=()))  # with lone surrogates
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | text | st.datetimes().map(lambda d: f"{d}Z"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=6,
)
near_requests = st.dictionaries(st.sampled_from(list(Request.model_fields)), values, max_size=3)


@seeded
@given(st.binary() | values.map(json.dumps).map(str.encode) | near_requests.map(json.dumps).map(str.encode))
def test_any_bytes_give_a_reason_or_a_request_that_survives_a_round_trip(body):
    decoded = decode_request(body)
    if isinstance(decoded, str):
        assert decoded.encode().startswith(b"The ")
    else:
        assert decode_request(encode(decoded)) == decoded


@pytest.mark.parametrize(
    "body",
    [
        b"[" * 100_000,
        b'{"params": {"a": ' + b"[" * 100 + b"]" * 100 + b"}}",
        b'{"params": {"n": ' + b"9" * 100_000 + b"}}",
        b'{"params": {"n": NaN}}',
        b'{"params": {"n": 1e999}}',
        b'{"version": 2}',
        b'{"type": "reply"}',
        b'{"deadline": "2026-01-01T00:00:00"}',
        b'{"deadline": "9999-12-31T23:59:59-12:00"}',
        b'{"not_before": "0001-01-01T00:00:00+12:00"}',
    ],
    ids=lambda body: body[:40].decode(),
)
def test_these_are_refused(body):
    assert isinstance(decode_request(body), str)


def test_nulls_are_ignored_unknown_fields_are_kept_and_the_deepest_params_are_accepted():
    assert decode_request(b'{"task_id": null, "params": null, "priority": null, "new": 1}') == Request(new=1)
    assert isinstance(decode_request(b'{"params": {"a": ' + b"[" * 99 + b"]" * 99 + b"}}"), Request)


def test_a_callback_can_carry_the_deepest_result():
    result = json.loads("[" * 100 + "]" * 100)
    callback = Request(capability="reach.callback", params={"reply": {"result": result}})
    assert decode_request(encode(callback)) == callback


@seeded
@given(st.lists(st.tuples(st.booleans(), st.text('"\\[]{}x', max_size=6)), min_size=97, max_size=103))
def test_nesting_is_counted_whatever_brackets_the_strings_hold(levels):
    value = 0
    for is_list, text in levels:
        value = [text, value] if is_list else {text: value, f"{text}.": text}
    decoded = decode_request(json.dumps({"params": {"a": value}}).encode())
    assert isinstance(decoded, str) == (len(levels) + 1 > 100)
