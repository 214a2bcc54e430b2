"""Listing and answering waits, and settling an unknown outcome."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Self
from urllib.parse import unquote

from fastapi import Query, Request
from pydantic import Field, model_validator

from reach_mq.admin import settling, waits
from reach_mq.client.rest import Order
from reach_mq.protocol.messages import Model, Wait
from reach_mq.server.api.common import WITH_A_BODY, Fabric, Who, new_router
from reach_mq.server.errors import documented
from reach_mq.store.asking import Listed

router = new_router("tasks")
REFUSALS = documented(*WITH_A_BODY, 404, 409, 410)


class Signal(Order):
    data: Any = Field(None, description="What the wait gives its handler.")


class Signalled(Model):
    task_id: str
    name: str


@dataclass(frozen=True)
class WaitInfo(Wait):
    """An open wait, with the capability of its task and the time when it opened."""

    capability: str
    since: datetime


class Verdict(Order):
    """Either `result`, or `failed`."""

    result: Any = Field(None, description="The effect did happen, and gave this. It may be null.")
    failed: bool = Field(False, description="It did not happen, and is not wanted.")
    step: str | None = Field(None, min_length=1, description="Chooses among several unknown outcomes.")

    @model_validator(mode="after")
    def _says_which(self) -> Self:
        if self.failed == ("result" in self.model_fields_set):
            raise ValueError('Give either `result`, or `"failed": true`.')
        return self


@router.post("/tasks/{id:path}/signals/{name:path}", responses=REFUSALS)
async def signal_task(
    http: Request, visitor: Who, id: str, name: str, body: Signal | None = None
) -> Signalled:
    """Answer the task's wait with this name, now or when it comes. The same data again is fine."""
    # Both may hold slashes, so only the path as it was sent tells where the id ends.
    sent = http.scope["raw_path"].decode("latin-1").partition("/v1/tasks/")[2]
    if "/signals/" in sent:
        id, name = map(unquote, sent.rsplit("/signals/", 1))
    task_id, _ = await visitor.signal(id, name, body.data if body else None)
    return Signalled(task_id=task_id, name=name)


@router.get("/waits")
async def list_waits(
    fabric: Fabric,
    visitor: Who,
    capability: str | None = None,
    name: str | None = None,
    task_id: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> list[WaitInfo]:
    """The open waits, oldest first. A caller gets those that it may answer."""

    def takes(each: Listed) -> bool:
        is_wanted = capability in (None, each.capability) and name in (None, each.name)
        is_wanted = is_wanted and task_id in (None, each.task_id)
        caller = visitor.caller
        return is_wanted and (not caller or caller.may_signal(each.capability, each.name, each.space))

    found = [
        WaitInfo(**vars(each.wait), capability=each.record.capability, since=each.since)
        for each in await waits.oldest(await fabric.store(), limit, takes)
    ]
    await visitor.grant_files(found)
    return found


# Below `/tasks/{id}`, an id that ends in `/signals` would turn this into a signal.
@router.post("/dead/{id:path}/settle", responses=REFUSALS)
async def settle_task(fabric: Fabric, visitor: Who, id: str, body: Verdict) -> settling.Settlement:
    """Say what became of an `outcome_unknown`. This works whether or not its dead letter is still there."""
    settlement = await settling.settle(
        fabric, id, happened=not body.failed, result=body.result, step=body.step
    )
    await visitor.note("settled", [id])
    return settlement
