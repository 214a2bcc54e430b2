"""What is parked, and why: how many tasks of a capability, and what each one waits for."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from datetime import UTC, datetime

from pydantic import Field

from reach_mq.protocol.messages import Model
from reach_mq.store import groups
from reach_mq.store.base import Store
from reach_mq.store.parking import WOKEN, why_parked
from reach_mq.store.records import Record

LATEST_TIME = 2.5e11  # a `datetime` cannot go much further
LISTED = 20  # of the tasks that are out in a group
NAMED = 3  # of those, in a sentence
COUNTED = 1000  # of a group's line, to find a task's place in it


class ParkedCounts(Model):
    group: int = Field(description="In the line of their group.")
    key: int = Field(description="Behind a task that holds their key.")
    suspended: int
    delayed: int = Field(description="Not yet due, or just being sent.")

    @property
    def total(self) -> int:
        return self.group + self.key + self.suspended + self.delayed

    def __str__(self) -> str:
        words = {"group": "behind a group", "key": "behind a key"}
        return ", ".join(f"{count:,} {words.get(why, why)}" for why, count in self if count)


class ParkedInfo(Model):
    """The task's request is in the store, and it has no message and no slot."""

    reason: str = Field(
        description="`group` (in its line), `key` (behind its holder) or `suspended`. Otherwise it is delayed "
        "or due, and this is what it came as: `task`, `child`, `undo`, `replay` or `tick`."
    )
    on: list[str] = Field(description="What it waits for, in words.")
    until: datetime | None = Field(description="When it goes on by itself.")
    due: bool = Field(description="It has been woken, and its message is about to be sent.")
    behind: list[str] | None = Field(
        None, description=f"Up to {LISTED} of the tasks that hold its group's places. Null in lists."
    )
    ahead: int | None = Field(
        None, description=f"How many are before it in the line. Null in lists, and from {COUNTED:,} up."
    )

    @classmethod
    def of(cls, record: Record) -> ParkedInfo | None:
        if not (parking := record.parking) or record.reply:
            return None
        if record.place and why_parked(record) == "group":
            return cls(
                reason="group", on=[f"a place in the group `{record.place.group}`"], until=None, due=False
            )
        until = datetime.fromtimestamp(min(parking.until, LATEST_TIME), UTC) if parking.until else None
        return cls(reason=parking.reason, on=parking.on, until=until, due=parking.until == WOKEN)

    def __str__(self) -> str:
        if self.due:
            return "It is due, and about to be queued."
        if self.reason == "key":
            return f"Parked behind {', '.join(self.on)}, which holds its key."
        if self.reason == "group":
            return self._in_line()
        if self.until and not self.on:
            return f"Delayed until {self.until:%Y-%m-%d %H:%M:%S} UTC."
        until = f", until {self.until:%Y-%m-%d %H:%M:%S} UTC at the latest" if self.until else ""
        return f"Waiting for {', '.join(self.on) or 'its time'}{until}."

    def _in_line(self) -> str:
        text = f"Waiting for {', '.join(self.on)}"
        if self.behind:
            text += f", behind {', '.join(self.behind[:NAMED])}{' and others' if self.behind[NAMED:] else ''}"
        return f"{text}." if self.ahead is None else f"{text}. It is number {self.ahead + 1:,} in line."


async def counts(store: Store, capability: str) -> ParkedCounts:
    group, key, suspended, due = [
        await store.parked_for(capability, why) for why in ("group", "key", "suspended", "due")
    ]
    return ParkedCounts(group=group, key=key, suspended=suspended, delayed=due)


async def explain(store: Store, record: Record) -> ParkedInfo | None:
    """With its place in its group's line."""
    info = (await explain_all(store, [record])).get(record.task_id)
    if info and info.reason == "group" and (place := record.place):
        first = [each for each, _ in await store.line(groups.line_of(place.capability, place.group), COUNTED)]
        info.ahead = first.index(record.task_id) if record.task_id in first else None
    return info


async def explain_all(store: Store, records: Iterable[Record]) -> dict[str, ParkedInfo]:
    """Those that are parked, by id. Each group is read once, however many of them are in its line."""
    found: dict[str, ParkedInfo] = {}
    lines: dict[tuple[str, str], list[ParkedInfo]] = {}
    for record in records:
        if info := ParkedInfo.of(record):
            found[record.task_id] = info
            if info.reason == "group" and record.place:
                lines.setdefault((record.place.capability, record.place.group), []).append(info)
    read = await asyncio.gather(*(store.change(groups.read_group, *line) for line in lines))
    for waiting, group in zip(lines.values(), read, strict=True):
        for info in waiting:
            info.behind = group.out[:LISTED]
    return found
