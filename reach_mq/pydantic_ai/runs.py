"""Names the steps of an agent's run. The names are in users' journals, so they may never change."""

from __future__ import annotations

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import RunContext

from reach_mq.agents.context import Context
from reach_mq.agents.place import Place, current_place
from reach_mq.agents.steps import Steps
from reach_mq.execution.frames import frames_of
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.names import digest

LONGEST_NAME = 200


@dataclass
class Run:
    """One `agent.run`, in one run of the handler."""

    context: Context
    steps: Steps
    name: str
    has_spoken: bool = False
    _uses: Counter[str] = field(default_factory=Counter)

    def step_name(self, ctx: RunContext[Any], what: str, prefix: str = "") -> str:
        """As `support/2/refund/call_x7`. Some providers repeat the ids of tool calls, so the turn is part of it."""
        name = prefix + "/".join(filter(None, [self.name, str(ctx.run_step), what, ctx.tool_call_id]))
        self._uses[name] += 1
        return _fit(name if self._uses[name] == 1 else f"{name}#{self._uses[name]}")


def _fit(name: str) -> str:
    """A provider chooses the ids, and some are a thousand characters long."""
    if len(name) <= LONGEST_NAME and name.isprintable():
        return name
    return "".join(filter(str.isprintable, name))[: LONGEST_NAME - 33] + f"~{digest(name)}"


def context_here(what: str) -> Context:
    if not (place := current_place.get()):
        raise ConfigError(f"`{what}` works only within a handler. Elsewhere, use `client.tools`.")
    if not place.task:
        raise ConfigError(f"`{what}` needs an `async def` handler, which awaits `agent.run`.")
    return Context(place.scope)


def begin_run(ctx: RunContext[Any], agent_name: str) -> None:
    """Call it from `for_run`."""
    context, place = context_here("Durable"), current_place.get()
    assert place
    if not (steps := place.scope.steps):
        raise ConfigError(f"`Durable` needs a durable handler. Set `durable=True` on `{context.capability}`.")
    label = (ctx.metadata or {}).get("step")
    name = f"{agent_name}.{label}" if label is not None else _by_order(place, ctx, agent_name)
    steps.notes[ctx.run_id] = Run(context, steps, f"{place.step}/{name}".removeprefix("/"))


def _by_order(place: Place, ctx: RunContext[Any], agent_name: str) -> str:
    """Branches may begin in another order when the handler runs again, and would then get each other's answers."""
    in_branches: list[bool] = place.notes.setdefault(agent_name, [])
    in_branches.append(not _is_in_the_main_line(place, ctx))
    if len(in_branches) > 1 and any(in_branches):
        raise ConfigError(
            f"The agent `{agent_name}` runs in several branches of this handler, so each run needs a name: "
            '`agent.run(..., metadata={"step": name})`.'
        )
    return agent_name if len(in_branches) == 1 else f"{agent_name}#{len(in_branches)}"


def _is_in_the_main_line(place: Place, ctx: RunContext[Any]) -> bool:
    """`for_run` has an asyncio task of its own. So this asks whether the handler's is waiting for just that."""
    assert place.task
    if place.task is asyncio.current_task():
        return True
    values = (value for frame in frames_of(place.task) for value in frame.f_locals.values())
    return any(isinstance(value, RunContext) and value.run_id == ctx.run_id for value in values)


def run_of(ctx: RunContext[Any]) -> Run | None:
    place = current_place.get()
    run: Run | None = place.scope.steps.notes.get(ctx.run_id) if place and place.scope.steps else None
    return run


def step_key() -> str:
    """Within a tool, an idempotency key for its provider. It is this call's own, and the same on every run."""
    if not (place := current_place.get()) or not place.step:
        raise ConfigError("`step_key` works only within a tool of a `Durable` agent, in a durable handler.")
    return Context(place.scope).key(place.step)
