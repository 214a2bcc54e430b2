"""One task for people to read: its fields, and then its waits, steps and undos."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from pydantic_core import to_json

from reach_mq.admin.journals import JournalInfo, StepInfo, answering_command
from reach_mq.admin.overview import TaskInfo
from reach_mq.cli.common import out, printable
from reach_mq.history.usage import usage_in_words
from reach_mq.protocol.codec import as_text
from reach_mq.protocol.messages import Wait

SHOWN_CHARACTERS = 100  # of a step's value
UNDOING = {
    "stopping": "Its handler and children are being stopped. Then the undos are called.",
    "calling": "The undos are being called, one at a time.",
    "done": "All undos have ended.",
}


def print_task(info: TaskInfo) -> None:
    apart = {"usage", "on_budget", "parked", "waits", *JournalInfo.model_fields}
    for name, value in info.model_dump(mode="json", exclude_none=True, exclude=apart).items():
        out.print(f"{name:<16}" + printable(as_text(value), keep="\n\t"))
    for name, text in (*_budget_rows(info), *_durable_rows(info)):
        out.print(f"{name:<16}{printable(text)}")


def wait_rows(wait: Wait) -> Iterator[tuple[str, str]]:
    yield "wait", wait.name
    if wait.question is not None:
        yield "  question", as_text(wait.question)
    if wait.schema:
        yield "  schema", as_text(wait.schema)
    if wait.until:
        yield "  until", f"{wait.until:%Y-%m-%d %H:%M:%S} UTC"
    yield "  answer", answering_command(wait)


def _budget_rows(info: TaskInfo) -> Iterator[tuple[str, str]]:
    if info.usage:
        yield "usage", usage_in_words(info.usage)
    if info.on_budget:
        yield "on_budget", f"Waiting for the budget `{info.on_budget}`."


def _durable_rows(info: TaskInfo) -> Iterator[tuple[str, str]]:
    if info.parked:
        yield "parked", str(info.parked)
    for step in info.steps or ():
        yield "step", f"{step.name}: {step.state}{_outcome(step)}"
    if info.signals:
        yield "signals", ", ".join(info.signals)
    for wait in info.waits or ():
        yield from wait_rows(wait)
    for unknown in info.unknown_outcomes or ():
        yield "unknown", unknown.name + (f" (task {unknown.task_id})" if unknown.task_id else "")
        command = shlex.join(["reach", "settle", info.task_id, "--step", unknown.name])
        yield "  settle", f"{command} --result JSON, or --failed"
    if info.undoing:
        yield "undoing", UNDOING[info.undoing]
    for undo in info.undos or ():
        state = f"{undo.status or 'called'} as {undo.task_id}" if undo.task_id else "not called"
        yield "undo", f"{undo.name} ({undo.capability}): {state}"


def _outcome(step: StepInfo) -> str:
    if step.error:
        text = f"{step.error.code}: {step.error.message}".removesuffix(": ")
    elif step.state == "succeeded":
        text = "with a value too large to show" if step.omitted else to_json(step.value).decode()
    else:
        return ""
    return f", {text[:SHOWN_CHARACTERS]}{'…' if len(text) > SHOWN_CHARACTERS else ''}"
