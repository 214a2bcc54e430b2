"""What the operator's commands show and change."""

from typing import Annotated, Self

from fastapi import Path, Query, Request
from pydantic import Field, model_validator

from reach_mq.admin import controls, dead, overview
from reach_mq.admin.traces import History
from reach_mq.client.rest import Order
from reach_mq.history.traces import Trace
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.messages import DeadLetter, Model
from reach_mq.protocol.names import POOL
from reach_mq.server.api.common import WITH_A_BODY, Fabric, Who, new_router
from reach_mq.server.errors import documented

router = new_router("operations")

# Only for the document: `set_weight` checks it, with a better message.
Pool = Annotated[str, Path(json_schema_extra={"pattern": POOL})]


class Weight(Order):
    weight: float | None = Field(ge=0, le=1e6, description="null clears it.")


class Alias(Order):
    capability: str


class Pause(Order):
    paused: bool


class Paused(Model):
    capability: str
    paused: bool


class Letters(Order):
    """Either `ids`, or `all`. `capability` narrows both."""

    ids: list[str] | None = Field(None, max_length=1000)
    all: bool = False
    capability: str | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _says_which(self) -> Self:
        if self.all == (self.ids is not None):
            raise ValueError('Give either `ids`, or `"all": true`.')
        return self


class Replay(Letters):
    """Either `ids`, or `all`. `capability` narrows both."""

    force: bool = Field(False, description="Also replay tasks whose outcome is unknown.")


@router.get("/capabilities")
async def list_capabilities(fabric: Fabric, visitor: Who, prefix: str = "") -> list[overview.CapabilityInfo]:
    """With schemas and live instances. One that has had a worker stays listed without instances."""
    found = [each for each in await overview.capabilities(fabric, prefix) if visitor.sees(each.name)]
    for each in found if visitor.caller else ():
        each.graph = None  # it names the capabilities that a workflow calls
    return found


@router.get("/queues")
async def list_queues(fabric: Fabric) -> list[overview.QueueInfo]:
    """Depths, consumers, and what tasks are parked or wait for."""
    return await overview.queues(fabric)


@router.get("/traces/{id:path}", responses=documented(404))
async def get_trace(http: Request, id: str) -> Trace:
    """All tasks of a trace, from the event stream. While history is off, those that the store finds."""
    history: History = http.app.state.history
    return await history.trace(id)


@router.put("/weights/{pool}", responses=documented(*WITH_A_BODY, 404))
async def set_weight(fabric: Fabric, visitor: Who, pool: Pool, body: Weight) -> list[controls.Share]:
    """Set the weight of `name@version`. Gives the resulting shares."""
    shares = await controls.set_weight(fabric, pool, body.weight)
    visitor.note_setting(controls.weight_in_words(pool, body.weight))
    return shares


@router.put("/aliases/{name}", status_code=204, responses=documented(*WITH_A_BODY, 404, 409))
async def set_alias(fabric: Fabric, name: str, body: Alias) -> None:
    """Give a capability another name."""
    await controls.set_alias(fabric, name, body.capability)


@router.delete("/aliases/{name}", status_code=204, responses=documented(404))
async def clear_alias(fabric: Fabric, name: str) -> None:
    """Free an alias, or the name of a retired capability."""
    await controls.clear_name(fabric, name)


@router.put("/capabilities/{name}/paused", responses=documented(*WITH_A_BODY, 404))
async def set_paused(fabric: Fabric, visitor: Who, name: str, body: Pause) -> Paused:
    """While it is paused, running tasks finish and new ones queue."""
    name = await controls.set_paused(fabric, name, body.paused)
    visitor.note_setting(controls.pause_in_words(name, body.paused), name)
    return Paused(capability=name, paused=body.paused)


@router.get("/dead", responses=documented(404))
async def list_dead_letters(
    fabric: Fabric,
    capability: Annotated[str | None, Query(min_length=1)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> list[DeadLetter]:
    """Oldest first within a capability, without their bodies."""
    return await dead.letters(fabric, capability=capability, limit=limit)


@router.post("/dead/replay", responses=documented(*WITH_A_BODY, 404))
async def replay_dead_letters(fabric: Fabric, visitor: Who, body: Replay) -> list[dead.Handled]:
    """Run the tasks again, under the same key and trace."""
    handled = await dead.replay(fabric, body.ids, capability=body.capability, force=body.force)
    await visitor.note_letters(handled)
    return handled


@router.post("/dead/purge", responses=documented(*WITH_A_BODY, 404))
async def purge_dead_letters(fabric: Fabric, visitor: Who, body: Letters) -> list[dead.Handled]:
    """Delete dead letters for good."""
    handled = await dead.purge(fabric, body.ids, capability=body.capability)
    await visitor.note_letters(handled)
    return handled


@router.get("/dead/{id:path}", responses=documented(404))
async def get_dead_letter(fabric: Fabric, id: str) -> DeadLetter:
    """With the original request as `body`."""
    if not (found := await dead.letters(fabric, ids=[id], bodies=True)):
        raise ReachError("task_not_found", "No such dead letter. /v1/dead lists what there is.", task_id=id)
    return found[0]
