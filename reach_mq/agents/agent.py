"""Declaring agents."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from types import EllipsisType
from typing import Any, Literal, TypeVar
from zoneinfo import ZoneInfo

from pydantic import ValidationError

from reach_mq.agents.handler import Handler
from reach_mq.agents.hooks import Hook
from reach_mq.agents.policy import Policy
from reach_mq.client.remote import Call, unpacked
from reach_mq.protocol.codec import explain
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.names import check_capability, check_pool_part, is_pattern
from reach_mq.protocol.schedule import Schedule, Timing

F = TypeVar("F", bound=Callable[..., Any])
H = TypeVar("H", bound=Callable[[Any], Iterator[None] | AsyncIterator[None]])
RetryOn = type[BaseException] | Sequence[type[BaseException]] | Callable[[Any], bool]


def check_weight(weight: float | None) -> float | None:
    if weight is not None and not 0 <= weight <= 1_000_000:
        raise ConfigError(f"A weight is a number from 0 to 1,000,000, not {weight}.")
    return weight


class Agent:
    """A named, versioned set of capabilities.

    `calls` lists the capabilities and patterns that its handlers may call. `lifespan` makes an async
    context manager that is entered before the first task; what it yields is `ctx.state`.
    """

    _may_use_reserved_names = False

    def __init__(
        self,
        name: str,
        version: str = "0",
        *,
        calls: Sequence[str] = (),
        weight: float | None = None,
        standby: bool = False,
        lifespan: Callable[[], AbstractAsyncContextManager[Any]] | None = None,
    ) -> None:
        self.name = check_pool_part("name", name)
        self.version = check_pool_part("version", version)
        self.calls = [c if is_pattern(c) else check_capability(c, reserved=True) for c in _listed(calls)]
        self.weight = check_weight(weight)
        self.standby = standby
        self.lifespan = lifespan
        self._handlers: dict[str, Handler] = {}
        self._hooks: list[Hook] = []
        self._schedules: dict[str, Schedule] = {}

    def __repr__(self) -> str:
        return f"Agent({self.name!r}, {self.version!r})"

    def capability(
        self,
        name: str,
        *,
        timeout: float | EllipsisType | None = ...,
        retries: int | EllipsisType = ...,
        retry_on: RetryOn = (),
        backoff: float | Sequence[float] = 1,
        repeatable: bool = True,
        concurrency: int = 16,
        rate: str | None = None,
        breaker: int | None = 10,
        aliases: Sequence[str] = (),
        preferred: bool = False,
        isolate: bool = False,
        keep_params: bool = False,
        durable: bool = False,
        group_by: str | None = None,
        per_group: int = 1,
        description: str | None = None,
        examples: Sequence[str] = (),
        text_param: str | Literal[False] | None = None,
        input_schema: dict[str, Any] | None = None,
        output_schema: dict[str, Any] | None = None,
    ) -> Callable[[F], F]:
        """Offer the decorated function under `name`. `timeout` and `retries` default to the settings."""
        if callable(name):
            raise ConfigError('`capability` needs a name, as in `@agent.capability("text.summarize")`.')
        names = [
            check_capability(n, reserved=self._may_use_reserved_names) for n in (name, *_listed(aliases))
        ]
        options = {
            "timeout": timeout,
            "retries": retries,
            "retry_on": retry_on,
            "backoff": backoff,
            "repeatable": repeatable,
            "concurrency": concurrency,
            "rate": rate,
            "breaker": breaker,
            "preferred": preferred,
            "isolate": isolate,
            "keep_params": keep_params,
            "durable": durable,
            "group_by": group_by,
            "per_group": per_group,
        }
        try:
            policy = Policy.model_validate(
                {option: value for option, value in options.items() if value is not ...}
            )
        except ValidationError as error:
            raise ConfigError(f"Wrong option for `{name}`: {explain(error)}.") from None

        def register(function: F) -> F:
            taken = [n for handler in self._handlers.values() for n in (handler.name, *handler.aliases)]
            if twice := [n for n in names if n in taken or names.count(n) > 1]:
                raise ConfigError(f"The agent `{self.name}` uses the name `{twice[0]}` twice. Rename one.")
            self._handlers[name] = Handler(
                name,
                function,
                policy,
                aliases=names[1:],
                description=description,
                examples=_listed(examples),
                text_param=text_param,
                input_schema=input_schema,
                output_schema=output_schema,
                hooks=self._hooks,
            )
            return function

        return register

    def schedule(
        self,
        capability: str | Call[Any],
        params: Any = None,
        *,
        cron: str | None = None,
        every: float | timedelta | str | None = None,
        timezone: str | ZoneInfo = "UTC",
        name: str | None = None,
        overlap: bool = False,
        catch_up: float = 3600,
    ) -> None:
        """Submit one task at each tick, across the fleet, for as long as a worker runs this agent."""
        capability, params = unpacked(capability, params)
        timing = Timing.of(cron, every, timezone)
        schedule = Schedule.of(capability, params, timing, name=name, overlap=overlap, catch_up=catch_up)
        if schedule.name in self._schedules:
            raise ConfigError(
                f"The agent `{self.name}` has the schedule `{schedule.name}` twice. Give one a `name`."
            )
        self._schedules[schedule.name] = schedule

    def around(self, hook: H) -> H:
        """Wrap each run of each handler in a generator of `ctx` that yields once. The first is the outermost."""
        self._hooks.append(Hook(hook))
        return hook


class BuiltinAgent(Agent):
    """One of our own, which may offer names below `reach.`."""

    _may_use_reserved_names = True


def handlers(agent: Agent) -> dict[str, Handler]:
    """For the rest of the package. It is no method, so that it stays out of an agent's public API."""
    return agent._handlers


def schedules(agent: Agent) -> list[Schedule]:
    return list(agent._schedules.values())


def _listed(values: Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)
