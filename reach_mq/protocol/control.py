"""The messages on the control exchange, which keep the directory and carry orders to workers."""

from __future__ import annotations

from typing import Annotated, Any, Literal, get_args

from pydantic import AwareDatetime, Field, field_validator

from reach_mq.protocol.messages import Model, Wire
from reach_mq.protocol.names import POOL

HEARTBEAT_INTERVAL = 5.0
SILENCE = 15.0
#: What a request may name in `requires` and still run here. Anything else is left to another worker.
FEATURES = {"files", "meta", "spaces"}

# Why an instance does or does not take tasks. `directed` is weight 0; `open` and `trial` are the breaker.
State = Literal["serving", "directed", "standby", "paused", "open", "trial", "stalled", "stopping"]


class Offer(Model):
    """How one capability stands on one instance."""

    digest: str = Field("", description="Names the description, which a `describe` message fetches.")
    aliases: list[str] = Field(default_factory=list)
    state: State = "serving"
    running: int = 0
    concurrency: int = 1
    completed: int = 0
    latency_ms: float | None = None
    error_rate: float = Field(0, ge=0, le=1)
    keep_params: bool | None = Field(None, description="A producer records the params with the task.")
    group_by: str | None = Field(None, description="A producer with the store parks such tasks itself.")
    per_group: int | None = None
    on_budget: dict[str, int] | None = Field(None, description="How many running tasks wait for each budget.")
    has_rate: bool | None = None
    stranded: list[str] | None = Field(
        None, description="The agents without a live instance to which it has just seen tasks directed."
    )

    @field_validator("state", mode="before")
    @classmethod
    def _known(cls, state: object) -> object:
        # A later version's new state must not hide the whole instance.
        return state if state in get_args(State) else "stalled"


class Heartbeat(Wire):
    """An instance says that it lives, every 5 s. Routing key `heartbeat`."""

    type: Literal["heartbeat"] = "heartbeat"
    instance: str
    agent: str = Field(pattern=POOL)
    capabilities: dict[str, Offer] = Field(default_factory=dict)
    healthy: bool = True
    leaving: bool = False
    standby: bool = False
    weight: float | None = Field(None, ge=0, le=1e6)
    calls: list[str] = Field(default_factory=list)
    store: str | None = Field(None, description="The id of the store that the instance uses.")
    features: list[str] | None = Field(None, description="What a request may require of the instance.")
    sent_at: AwareDatetime | None = None

    @property
    def is_of_first_release(self) -> bool:
        """Agents in other languages announce no features either, but they have no store."""
        return self.features is None and self.store is not None


class Probe(Wire):
    """Asks every instance for a heartbeat, to the routing key `to.<sender>`. Routing key `workers`."""

    type: Literal["probe"] = "probe"
    sender: str = Field(pattern=r"^[A-Za-z0-9_-]{1,100}$")


class Describe(Wire):
    """Asks one instance for its descriptions, to the routing key `to.<sender>`. Routing key `workers`."""

    type: Literal["describe"] = "describe"
    sender: str = Field(pattern=r"^[A-Za-z0-9_-]{1,100}$")
    instance: str


class Description(Wire):
    """What a capability does, takes and gives."""

    type: Literal["description"] = "description"
    name: str
    digest: str = ""
    description: str = ""
    input_schema: dict[str, Any] = Field(default_factory=dict)
    output_schema: dict[str, Any] = Field(default_factory=dict)
    examples: list[str] = Field(default_factory=list)
    text_param: str | None = None
    graph: dict[str, Any] | None = Field(None, description="A workflow's nodes and what each waits for.")


class Cancel(Wire):
    """Stops a task and its attached children. Routing key `workers`."""

    type: Literal["cancel"] = "cancel"
    task_id: str = Field(min_length=1, max_length=200)
    capability: str = ""
    trace_id: str = Field("", max_length=200)
    reply_to: str | None = Field(
        None, max_length=200, description="With `capability`, from a client without a store."
    )


class Changed(Wire):
    """An operator changed a setting in the store. Routing key `workers`."""

    type: Literal["changed"] = "changed"


class Delaying(Wire):
    """Tasks of this capability are on the delay ladder. Routing key `workers`."""

    type: Literal["delaying"] = "delaying"
    capability: str


class Nudge(Wire):
    """The store has news of a task, for its worker or one who waits for it. Routing key `to.<process>`."""

    type: Literal["nudge"] = "nudge"
    task_id: str = Field(min_length=1, max_length=200)


Control = Annotated[
    Heartbeat | Probe | Describe | Description | Cancel | Changed | Delaying | Nudge,
    Field(discriminator="type"),
]
