"""Chooses the messages to keep: one of each kind from real traffic, and some that traffic lacks."""

import json

from reach_mq.protocol.codec import dead_letter, encode
from reach_mq.protocol.control import Nudge
from reach_mq.protocol.events import Event, Events
from reach_mq.protocol.messages import Request, Status, Update, Updates, error_reply


def samples(traffic):
    found = {}
    for message in traffic:
        body = message["body"]
        name = "-".join(filter(None, (body["type"], body.get("status"))))
        if len(str(body)) > len(str(found.get(name, {}).get("body", ""))):  # the richest of its kind
            found[name] = message
    to_quote = {"exchange": "reach.tasks", "routing_key": "shop.quote"}
    unreadable = error_reply(Request(task_id="binary"), Status.REJECTED, "invalid_message", "Not UTF-8.")
    return found | {
        "events": _merged(traffic, "events"),
        "updates": _merged(traffic, "updates"),
        "events-rare": {"body": json.loads(encode(_rare_events()))},
        "updates-durable": {"body": json.loads(encode(_durable_updates()))},
        "nudge": {"body": json.loads(encode(Nudge(task_id="waiting")))},
        "request-typed": to_quote | {"body": {"params": {"item": "tea"}}},
        "request-full": to_quote | {"priority": 7, "body": json.loads(encode(_full_request()))},
        "dead_letter-binary": {"body": json.loads(encode(dead_letter(unreadable, None, b"\xff\x00")))},
    }


def waiting(traffic, records):
    """What the queues hold at the time of a dump: each open task's last request, and the dead letters."""
    bodies = [message["body"] for message in traffic]
    return {
        "requests": {
            body["task_id"]: body
            for body in bodies
            if body["type"] == "request" and not records[body["task_id"]]["reply"]
        },
        "dead_letters": {body["task_id"]: body for body in bodies if body["type"] == "dead_letter"},
    }


def _merged(traffic, batch):
    """One batch with an item of every shape. Where real batches end is chance, and would decide what is kept."""
    messages = [message for message in traffic if message["body"]["type"] == batch]
    items = [item for message in messages for item in message["body"][batch]]
    shapes = {(item["kind"], item.get("status"), item.get("seq"), *item): item for item in items}
    return messages[0] | {"body": messages[0]["body"] | {batch: list(shapes.values())}}


def _rare_events():
    about = {"at": 1767323045.678, "capability": "shop.quote"}
    return Events(
        events=[
            Event(kind="created", task_id="again", replay_of="earlier", meta={"tenant": "acme"}, **about),
            Event(kind="refused", task_id="child", parent_id="parent", code="call_loop", **about),
            Event(kind="callback_delivered", task_id="full", **about),
            Event(kind="step_finished", task_id="waiting", name="read", status="succeeded", **about),
            Event(kind="wait_opened", task_id="waiting", name="approval", **about),
            Event(kind="suspended", task_id="waiting", name="signal approval", **about),
            Event(kind="signalled", task_id="waiting", name="approval", **about),
            Event(kind="started", task_id="waiting", attempt=1, resumed=True, **about),
            Event(
                kind="finished", task_id="paid", status="succeeded", usage={"model": {"tokens": 12}}, **about
            ),
            Event(kind="tick_skipped", name="daily", code="overlap", **about),
            Event(kind="passed_on", task_id="picky", code="invalid_params", **about),
            Event(
                kind="started",
                task_id="node",
                caller="shop.flow",
                called_by="shop",
                graph="5d41402a",
                **about,
            ),
            Event(kind="operated", task_id="waiting", name="cancelled", by="night-shift", **about),
            Event(kind="breaker_opened", **about),
            Event(kind="breaker_closed", **about),
            Event(kind="alert", code="no_consumer", detail="3 tasks wait", **about),
        ]
    )


def _durable_updates():
    wait = {"task_id": "waiting", "name": "approval", "question": "Pay?", "schema": {}, "until": None}
    updates = [
        Update(seq=1, attempt=1, kind="chunk", data="one", durable=True, step="read"),
        Update(seq=2, attempt=2, kind="rewind", data=0, durable=True),
        Update(seq=3, attempt=2, kind="wait", data=wait, durable=True),
    ]
    return Updates(task_id="waiting", updates=updates)


def _full_request():
    return Request(
        task_id="full",
        capability="shop.quote",
        params={"item": "tea"},
        meta={"tenant": "acme"},
        created_at="2026-01-02T03:04:05.678901Z",
        not_before="2026-01-02T03:05:00+08:00",
        deadline="2999-01-01T00:00:00Z",
        timeout_ms=1500,
        trace_id="4bf92f3577b34da6a3ce929d0e0e4736",
        traceparent="00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
        parent_id="parent",
        attached=True,
        step="price",
        path=["shop.order"],
        idempotency_key="quote-9",
        priority=7,
        attempt=2,
        agent="shop@1.0.0",
        updates=True,
        live=True,
        batch=True,
        callback_url="https://example.com/hook",
        topic="ended",
        replay_of="earlier",
        tracestate="vendor=value",
        requires=[],
        refused_by=["shop@0.9.0#0a1b2c3d"],
        variant=[1],
        first_key="first",
        space="billing",
        called_by="shop",
        scheduled_at="2026-01-02T03:00:00Z",
    )
