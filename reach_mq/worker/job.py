"""One delivery on its way through the executor, and what can become of its message."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reach_mq.protocol.messages import ErrorInfo, Reply, Request
from reach_mq.store.records import Record
from reach_mq.transport.base import Delivery
from reach_mq.worker.attempt import Attempt


@dataclass(slots=True)
class Answer:
    """The task has ended: tell everyone who should know."""

    reply: Reply
    dead: bool


@dataclass(slots=True)
class Forward:
    """The task comes round again, to a pool's lane or the shared queue."""

    delay: float = 0
    pool: str | None = None
    first: bool = False  # ahead of any backlog, because it has had its turn in the queue
    or_else: str | None = None  # the pool whose lane takes it if that queue is full


class HandBack:
    """The message returns to its place in the queue."""


Next = Answer | Forward | HandBack


class Job:
    """One delivery on its way through the executor."""

    request: Request
    arguments: dict[str, Any]
    claimed: Record | None = None
    refusal: ErrorInfo | None = None
    attempt: Attempt | None = None
    isolated = False
    too_late = False
    recorded = False
    released = False
    awaited_by_record = False

    def __init__(self, delivery: Delivery, needs_no_slot: Callable[[], None]) -> None:
        self.delivery = delivery
        self.needs_no_slot = needs_no_slot  # to be called once it is certain that no handler will run
