"""The public face of a worker."""

from __future__ import annotations

from typing import Self

from reach_mq.agents.agent import Agent
from reach_mq.protocol.log import warnings_on_stderr
from reach_mq.settings import Settings
from reach_mq.worker.runtime import WorkerRuntime

DEFAULT_GRACE = 25.0


class Worker:
    """Runs agents. Use it with `async with` inside another program, or `await run()`.

    On leaving, running tasks get `grace` seconds, and the rest are handed back.
    """

    def __init__(
        self,
        *agents: Agent,
        url: str | None = None,
        store: str | None = None,
        namespace: str | None = None,
        grace: float = DEFAULT_GRACE,
    ) -> None:
        settings = Settings.load(url=url, store_url=store, namespace=namespace)
        self._runtime = WorkerRuntime(agents, settings, grace)

    async def run(self) -> None:
        """Work until SIGTERM or SIGINT, or until cancelled. A further SIGINT skips the grace period.

        If the program has not set up `logging`, warnings and errors go to stderr meanwhile.
        """
        with warnings_on_stderr():
            await self._runtime.run_until_signal(self)

    @property
    def ready(self) -> bool:
        """Whether it is connected to broker and store, and takes tasks unless an operator said otherwise."""
        return self._runtime.ready

    async def __aenter__(self) -> Self:
        await self._runtime.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runtime.__aexit__()
