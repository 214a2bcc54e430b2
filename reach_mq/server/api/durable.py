"""Signalling a durable task, and settling an unknown outcome."""

from typing import Any, Self
from urllib.parse import unquote

from fastapi import Request
from pydantic import Field, model_validator

from reach_mq.admin import settling
from reach_mq.client.rest import Order
from reach_mq.client.tracking import BrokerTracker
from reach_mq.protocol.messages import Model
from reach_mq.protocol.names import check_step_name
from reach_mq.server.api.common import WITH_A_BODY, Fabric, new_router
from reach_mq.server.errors import documented

router = new_router("tasks")
REFUSALS = documented(*WITH_A_BODY, 404, 409, 410)


class Signal(Order):
    data: Any = Field(None, description="What the wait gives its handler.")


class Signalled(Model):
    task_id: str
    name: str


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
    http: Request, fabric: Fabric, id: str, name: str, body: Signal | None = None
) -> Signalled:
    """Answer the task's wait with this name, now or when it comes. The same data again is fine."""
    # Both may hold slashes, so only the path as it was sent tells where the id ends.
    sent = http.scope["raw_path"].decode("latin-1").partition("/v1/tasks/")[2]
    if "/signals/" in sent:
        id, name = map(unquote, sent.rsplit("/signals/", 1))
    await BrokerTracker(fabric, id).signal(check_step_name(name, "a signal"), body.data if body else None)
    return Signalled(task_id=id, name=name)


# Below `/tasks/{id}`, an id that ends in `/signals` would turn this into a signal.
@router.post("/dead/{id:path}/settle", responses=REFUSALS)
async def settle_task(fabric: Fabric, id: str, body: Verdict) -> settling.Settlement:
    """Say what became of an `outcome_unknown`. This works whether or not its dead letter is still there."""
    return await settling.settle(fabric, id, happened=not body.failed, result=body.result, step=body.step)
