"""Dead letters: the list, one letter, replaying and purging."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Request, Response
from pydantic_core import from_json

from reach_mq.admin import dead
from reach_mq.protocol.errors import ReachError
from reach_mq.server.console.pages import Page, done, parts, render, url

router = APIRouter(route_class=Page)
LISTED = 100


@router.get("/console/dead")
async def letters(request: Request, capability: str = "") -> Response:
    fabric, _, watch = parts(request)
    found = await dead.letters(fabric, capability=capability or None, limit=LISTED + 1)
    names = {queue.capability for queue in watch.queues if queue.kind == "dead" and queue.ready}
    return render(
        request,
        "dead",
        letters=found[:LISTED],
        more=len(found) > LISTED,
        capability=capability,
        capabilities=sorted(filter(None, {*names, capability, *(letter.capability for letter in found)})),
    )


@router.get("/console/letter")
async def letter(request: Request, id: str, capability: str = "") -> Response:
    fabric = parts(request)[0]
    found = await dead.letters(fabric, capability=_queue_of(request, capability), ids=[id], bodies=True)
    if not found:
        raise ReachError("not_found", f"No dead letter `{id:.200}`. It may have been replayed or purged.")
    body: Any = found[0].body
    with suppress(ValueError):
        body = from_json(body, allow_inf_nan=False)
    return render(request, "letter", letter=found[0], body=body)


@router.post("/console/dead")
async def handle(
    request: Request,
    action: Annotated[Literal["replay", "force", "purge", "replay_all", "purge_all"], Form()],
    id: Annotated[str, Form()] = "",
    capability: Annotated[str, Form()] = "",
) -> Response:
    fabric = parts(request)[0]
    ids, within = (
        (None, capability or None) if action.endswith("_all") else ([id], _queue_of(request, capability))
    )
    if action.startswith("purge"):
        handled = await dead.purge(fabric, ids, capability=within)
    else:
        handled = await dead.replay(fabric, ids, capability=within, force=action == "force")
    if ids and handled[0].new_task_id:
        when = "Replayed" if handled[0].outcome == "replayed" else "It was already replayed"
        return done(url("task", id=handled[0].new_task_id), f"{when}. This is the new task.")
    if ids and handled[0].outcome == "kept":
        return done(url("letter", id=id, capability=capability), f"Not replayed. {handled[0].reason}")
    counts = Counter(each.outcome.replace("_", " ") for each in handled)
    note = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()) or "Nothing was there"
    return done(url("dead"), f"{note}. {next((each.reason for each in handled if each.reason), '')}")


def _queue_of(request: Request, capability: str) -> str | None:
    """Knowing a letter's capability spares the other queues a scan. A parked letter's may be gone."""
    return capability if any(queue.capability == capability for queue in parts(request)[2].queues) else None
