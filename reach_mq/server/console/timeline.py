"""A task's timeline in words: its events, with its progress messages and its undos from the store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reach_mq.admin.journals import UndoInfo
from reach_mq.history.story import ENDINGS, Moment
from reach_mq.history.traces import TracedTask, duration
from reach_mq.history.usage import usage_in_words
from reach_mq.store.progress import Note
from reach_mq.store.records import Record


class Entry(NamedTuple):
    at: float
    title: str
    text: str
    tone: str  # a CSS class
    task_id: str | None = None  # of an undo


def entries(
    task: TracedTask,
    moments: Sequence[Moment],
    notes: Sequence[Note],
    undos: Sequence[UndoInfo],
    undo_records: Mapping[str, Record],
) -> list[Entry]:
    found = [
        _entry(task, moment)
        for moment in moments
        # A progress event and its note are made in the same instant.
        if moment.kind != "progress" or not any(abs(note.at - moment.at) < 0.01 for note in notes)
    ]
    found += [
        Entry(note.at, "progress", f"{_share(note.fraction)} {note.message}".strip(), "progress")
        for note in notes
    ]
    for undo in undos:
        if record := undo_records.get(undo.task_id or ""):
            text = f"{undo.name}, by `{undo.capability}`: {record.status}"
            found.append(Entry(record.created_at, "undo", text, record.status, record.task_id))
    return sorted(found, key=lambda entry: entry.at)


def _entry(task: TracedTask, moment: Moment) -> Entry:
    if moment.kind == "operated":
        return Entry(
            moment.at, moment.name or "", f"by {moment.by}" if moment.by else "in the console", "operated"
        )
    tone = task.status if moment.kind in ENDINGS else moment.status or moment.kind
    return Entry(moment.at, moment.kind.replace("_", " "), _text(task, moment), tone)


def _text(task: TracedTask, moment: Moment) -> str:
    match moment.kind:
        case "routed":
            return f"to {moment.agent}"
        case "passed_on":
            return f"by {moment.agent}, which does not take its params"
        case "started":
            return f"attempt {moment.attempt} on {moment.instance}"
        case "resumed":
            return f"on {moment.instance}"
        case "step_finished":
            return f"{moment.name}: {moment.code or moment.status} after {duration(moment.amount or 0)}"
        case "progress":
            return _share(moment.amount)
        case "retrying":
            return f"{moment.code}; again in {duration(moment.amount or 0)}"
        case "finished" | "refused":
            return _ending(task, moment)
    return moment.name or ""


def _ending(task: TracedTask, moment: Moment) -> str:
    text = moment.code or "succeeded"
    if moment.replayed:
        return f"{text}, with the result of an earlier task under its key"
    text += f" after {duration(moment.amount)}" if moment.amount else ""
    return f"{text}, having spent {usage_in_words(task.usage)}" if task.usage else text


def _share(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.0%}"
