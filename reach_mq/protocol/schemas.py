"""Writes the JSON Schema of every kind of message: `python -m reach_mq.protocol.schemas FOLDER`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from reach_mq.protocol.control import (
    Cancel,
    Changed,
    Delaying,
    Describe,
    Description,
    Heartbeat,
    Nudge,
    Probe,
)
from reach_mq.protocol.events import Events
from reach_mq.protocol.messages import DeadLetter, Replies, Reply, Request, Updates

KINDS = (
    Request,
    Reply,
    Replies,
    Updates,
    DeadLetter,
    Heartbeat,
    Probe,
    Describe,
    Description,
    Cancel,
    Changed,
    Delaying,
    Nudge,
    Events,
)


def schemas() -> dict[str, dict[str, Any]]:
    """By the value of each message's `type`."""
    return {kind.model_fields["type"].default: kind.model_json_schema() for kind in KINDS}


if __name__ == "__main__":
    for name, schema in schemas().items():
        Path(sys.argv[1], f"{name}.json").write_text(json.dumps(schema, indent=2) + "\n")
