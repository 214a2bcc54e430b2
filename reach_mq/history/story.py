"""One task's events, folded into one row. Their order does not matter, and neither does a second copy."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from reach_mq.protocol.events import Event
from reach_mq.protocol.messages import Status, Usage

MAX_MOMENTS = 200
MAX_PROGRESS = 20
MAX_NAME = 300
ENDINGS = ("finished", "refused")
_DERIVED = re.compile("([^~]+~)?[0-9a-f]{32}")  # in a space, it may have that one's prefix
_STATUS_AFTER = {"started": Status.RUNNING, "retrying": Status.RETRYING, "suspended": Status.WAITING}


class Moment(NamedTuple):
    """An event, without the fields that all of a task's events share."""

    at: float
    kind: str
    attempt: int | None = None
    agent: str | None = None
    instance: str | None = None
    code: str | None = None
    amount: float | None = None  # the run time or the delay in milliseconds, or the fraction done
    replayed: bool | None = None
    name: str | None = None  # of a step, wait or signal, what a suspended task awaits, or what was done to it
    status: str | None = None  # of a step
    by: str | None = None
    graph: str | None = None


@dataclass(slots=True)
class Story:
    task_id: str
    trace_id: str = ""
    capability: str = ""
    parent_id: str | None = None
    caller: str | None = None
    step: str | None = None
    key: str | None = None
    replay_of: str | None = None
    meta: dict[str, str] | None = None
    status: Status = Status.QUEUED
    at: float = 0
    moments: list[Moment] = field(default_factory=list)
    usage: Usage | None = None  # as its ending gives it

    def tell(self, events: list[Event]) -> Event | None:
        """Take in more events. Gives the one that ended the task, if it is among them."""
        ended, ending = self.status.ended, None
        for event in events:
            self._place(event)
            if event.kind in ENDINGS:
                if ended:
                    continue
                ended, ending, self.status = True, event, ending_status(event)
                self.usage = event.usage
            amount = event.fraction if event.kind == "progress" else event.runtime_ms or event.delay_ms
            facts = event.attempt, event.agent, event.instance, event.code, amount, event.replayed
            step_status = event.status if event.kind == "step_finished" else None
            name = event.name and event.name[:MAX_NAME]
            self.moments.append(
                Moment(event.at, event.kind, *facts, name, step_status, event.by, event.graph)
            )
        self.moments = _bounded(sorted(dict.fromkeys(self.moments), key=lambda moment: moment.at))
        self.at = self.moments[0].at
        if not ended:
            # By attempt first, because two workers' clocks may disagree.
            turns = [
                (m.attempt or 0, m.at, _STATUS_AFTER[m.kind]) for m in self.moments if m.kind in _STATUS_AFTER
            ]
            self.status = max(turns)[2] if turns else Status.QUEUED
        return ending

    def new_setbacks(self, events: list[Event]) -> list[Event]:
        """Ask before `tell`. They are the failed attempts and refused params that did not end the task."""
        found = {
            (event.at, str(event.kind)): event
            for event in events
            if event.kind in ("retrying", "passed_on") and event.code != "handed_back"
        }
        for moment in self.moments if found else ():
            found.pop((moment.at, moment.kind), None)
        return list(found.values())

    def _place(self, event: Event) -> None:
        # A producer may have used an alias; a worker, which counts attempts, knows the real name.
        if event.capability and (event.attempt is not None or not self.capability):
            self.capability = event.capability
        self.trace_id = self.trace_id or event.trace_id or ""
        self.parent_id = self.parent_id or event.parent_id
        self.caller = self.caller or event.caller
        self.step = self.step or event.step
        # A child's derived key tells a reader nothing, and any short number turns up in one by chance.
        if event.idempotency_key and not (event.parent_id and _DERIVED.fullmatch(event.idempotency_key)):
            self.key = event.idempotency_key
        self.replay_of = self.replay_of or event.replay_of
        self.meta = self.meta or event.meta


def ending_status(event: Event) -> Status:
    return event.status if event.status and event.status.ended else Status.REJECTED


def with_resumptions(moments: list[Moment]) -> list[Moment]:
    """A start that follows a suspension goes on with the same attempt, so its kind becomes `resumed`."""
    told, suspended = [], False
    for moment in moments:
        told.append(moment._replace(kind="resumed") if suspended and moment.kind == "started" else moment)
        if moment.kind in _STATUS_AFTER:
            suspended = moment.kind == "suspended"
    return told


def _bounded(moments: list[Moment]) -> list[Moment]:
    """The latest progress and, of a very long story, its beginning and its end."""
    if len(moments) <= MAX_PROGRESS:
        return moments
    stale = set([moment for moment in moments if moment.kind == "progress"][:-MAX_PROGRESS])
    moments = [moment for moment in moments if moment not in stale]
    del moments[MAX_MOMENTS // 2 : -MAX_MOMENTS // 2]
    return moments
