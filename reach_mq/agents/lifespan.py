"""An agent's lifespan, which the worker enters, and each process of an isolated handler too."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from reach_mq.protocol.errors import ConfigError

Lifespan = Callable[[], AbstractAsyncContextManager[Any]]


def lifespan_of(agent_name: str, lifespan: Lifespan | None) -> AbstractAsyncContextManager[Any]:
    manager = lifespan() if lifespan else nullcontext()
    if not isinstance(manager, AbstractAsyncContextManager):
        raise ConfigError(f"The lifespan of `{agent_name}` needs `@contextlib.asynccontextmanager`.")
    return manager
