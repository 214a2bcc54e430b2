"""What keeps a worker from starting, because it could only go wrong later."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress

from reach_mq.agents.agent import Agent, handlers, schedules
from reach_mq.agents.budget import Budget
from reach_mq.agents.handler import Handler
from reach_mq.protocol.errors import ConfigError, ReachError, upgrade_needed
from reach_mq.store.base import Store


def check_agents(agents: Sequence[Agent]) -> None:
    if not agents or not all(isinstance(agent, Agent) for agent in agents):
        raise ConfigError("A worker needs one or more agents, as in `Worker(agent)` or `Worker(*agents)`.")
    for agent in agents:
        if not handlers(agent) and not schedules(agent):
            raise ConfigError(f"The agent `{agent.name}` offers nothing. Add an `@agent.capability(...)`.")
    check_schedules(agents)


def check_schedules(agents: Sequence[Agent]) -> None:
    offered = {name: handler for agent in agents for name, handler in handlers(agent).items()}
    for agent in agents:
        for schedule in (each for each in schedules(agent) if each.capability in offered):
            try:
                handlers(agent).get(schedule.capability, offered[schedule.capability]).bind(schedule.params)
            except ReachError as error:
                raise ConfigError(
                    f"The schedule `{schedule.name}` could never run. {error.message}"
                ) from None


async def check_store_version(agents: Sequence[Agent], store: Store) -> None:
    if (use := next(_new_features(agents), None)) and not await store.upgraded():
        raise ConfigError(f"{use[0]} {upgrade_needed([use[1]])}", "upgrade_needed")


def _new_features(agents: Sequence[Agent]) -> Iterator[tuple[str, str]]:
    for agent in agents:
        for schedule in schedules(agent):
            yield f"`{schedule.name}` is scheduled.", "schedules"
        for name, handler in handlers(agent).items():
            if handler.policy.durable:
                yield f"`{name}` is durable.", "durable handlers"
            if handler.policy.group_by:
                yield f"`{name}` has a `group_by`.", "groups"
            if handler.meter or _names_a_budget(handler):
                yield f"`{name}` has a budget.", "budgets"
            if handler.has_files:
                yield f"`{name}` takes or returns a `File`.", "files"


def _names_a_budget(handler: Handler) -> bool:
    """One that it reaches in another way is refused at its first `ctx.spend`."""
    with suppress(TypeError, ValueError):
        variables = inspect.getclosurevars(inspect.unwrap(handler.function))
        named = (*variables.globals.values(), *variables.nonlocals.values())
        return any(each is Budget or isinstance(each, Budget) for each in named)
    return False
