"""Dead letters: the list, one letter, replaying and purging."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Request, Response
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from reach_mq.admin import controls, dead
from reach_mq.admin.dead import Handled
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable
from reach_mq.protocol.messages import utc_now
from reach_mq.server.console import forms
from reach_mq.server.console.pages import (
    Page,
    Text,
    done,
    fabric_of,
    is_periodic,
    own_page,
    render,
    visitor_of,
    watch_of,
)
from reach_mq.server.console.templating import url

router = APIRouter(route_class=Page)
PAGE = 50
AT_ONCE = 5000  # that are counted, and that a bulk action takes


@router.get("/console/dead")
async def letters(request: Request, capability: str = "", q: str = "", start: int = 0) -> Response:
    fabric, watch = fabric_of(request), watch_of(request)
    filters = {"capability": capability, "q": q.strip()}
    if is_periodic(request):  # whoever lists letters holds them, and would hide them from a replay elsewhere
        return render(request, "dead", letters=None)
    if not fabric.transport.connected:
        raise Unavailable("Dead letters are in the broker, which is out of reach. They show when it is back.")
    most = max(AT_ONCE, start + PAGE)
    found = await dead.letters(fabric, capability=capability or None, limit=most + 1, text=filters["q"])
    start = max(0, min(start, (len(found) - 1) // PAGE * PAGE))  # the last page may just have been purged
    names = {queue.capability for queue in watch.queues if queue.kind == "dead" and queue.ready}
    return render(
        request,
        "dead",
        letters=found[start : start + PAGE],
        start=start,
        count=min(len(found), most),
        has_more=len(found) > most,
        bulk=len(found[:AT_ONCE]),
        bulk_ids=to_json([letter.task_id for letter in found[:AT_ONCE]]).decode(),
        unknown=sum(letter.error.code == "outcome_unknown" for letter in found[:AT_ONCE]),
        read_at=utc_now(),
        filters=filters,
        capabilities=sorted(filter(None, {*names, capability, *(letter.capability for letter in found)})),
        earlier=start and url("dead", **filters, start=max(start - PAGE, 0) or None),
        later=len(found) > start + PAGE and url("dead", **filters, start=start + PAGE),
    )


@router.get("/console/letter")
async def letter(request: Request, id: str, capability: str = "", can_force: bool = False) -> Response:
    fabric = fabric_of(request)
    if is_periodic(request):
        return render(request, "letter", letter=None)
    found = await dead.letters(fabric, capability=_queue_of(request, capability), ids=[id], bodies=True)
    if not found:
        raise ReachError("not_found", f"No dead letter `{id:.200}`. It may have been replayed or purged.")
    body: Any = found[0].body
    with suppress(ValueError):
        body = from_json(body, allow_inf_nan=False)
    return render(request, "letter", letter=found[0], body=body, can_force=can_force)


@router.post("/console/dead")
async def handle(
    request: Request,
    action: Annotated[Literal["replay", "force", "purge", "replay_all", "purge_all"], Form()],
    id: Text = "",
    ids: Text = "",
    capability: Text = "",
    back: Text = "",
) -> Response:
    """A page's bulk action has the `ids` that it has counted, so it touches no letter that came later."""
    fabric, watch = fabric_of(request), watch_of(request)
    controls.require_broker(fabric)
    is_bulk = action.endswith("_all")
    wanted, within = (_listed(ids), capability or None) if is_bulk else ([id], _queue_of(request, capability))
    if action.startswith("purge"):
        handled = await dead.purge(fabric, wanted, capability=within)
    else:
        handled = await dead.replay(fabric, wanted, capability=within, force=action == "force")
    await visitor_of(request).note_letters(handled)
    with suppress(Unavailable):
        await watch.count()
    if not is_bulk and handled[0].new_task_id:
        when = "Replayed" if handled[0].outcome == "replayed" else "It was already replayed"
        return done(request, url("task", id=handled[0].new_task_id), f"{when}. This is the new task.")
    if not is_bulk and handled[0].outcome == "kept":
        can_force = dead.FORCE_ADVICE in (handled[0].reason or "")
        letter_page = url("letter", id=id, capability=capability, can_force=can_force or None)
        return done(request, letter_page, f"Not replayed. {_reason(handled)}")
    return done(
        request, own_page(back, url("dead", capability=capability if is_bulk else "")), _summary(handled)
    )


def _listed(ids: str) -> list[str] | None:
    try:
        return TypeAdapter(list[str]).validate_json(ids) if ids else None
    except ValidationError:
        raise ConfigError(forms.DAMAGED) from None


def _summary(handled: list[Handled]) -> str:
    counts = Counter(each.outcome.replace("_", " ") for each in handled)
    note = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()) or "Nothing was there"
    return f"{note}. {_reason(handled)}"


def _reason(handled: list[Handled]) -> str:
    first = next((each.reason for each in handled if each.reason), "")
    return first.replace(dead.FORCE_ADVICE, "press its Replay anyway")


def _queue_of(request: Request, capability: str) -> str | None:
    """Knowing a letter's capability spares the other queues a scan. Its own queue may be gone."""
    return capability if any(queue.capability == capability for queue in watch_of(request).queues) else None
