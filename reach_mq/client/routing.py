"""Where a request goes, or why it goes nowhere."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import ReachError, did_you_mean
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Request, TaskError, rejection
from reach_mq.protocol.names import ROUTE, is_capability, is_pattern

log = get_logger("reach_mq.client")


class Routing:
    def __init__(self, fabric: FabricConnection) -> None:
        self._fabric = fabric
        self._directory = fabric.directory
        self._warned: dict[str, float] = {}

    async def resolve(self, request: Request) -> None:
        """Replace a pattern or a live alias in the request with its capability."""
        name = request.capability
        if name in self._directory.providers:
            return
        if is_pattern(name):
            request.capability = await self.match(request)
        elif is_capability(name):
            request.capability = self._directory.resolve(name)
        else:
            raise await self.not_found(request)

    async def match(self, request: Request, among: Callable[[str], bool] | None = None) -> str:
        def choose() -> str | None:
            return self._directory.below(request.capability, request.key, request.agent, among)

        await self._directory.warmed()  # on a part of the directory, a key would choose differently
        if chosen := choose():
            return chosen
        await self._directory.expect(choose)
        if chosen := choose():
            return chosen
        raise rejection(
            request, "capability_not_found", f"No live capability matches `{request.capability}`."
        )

    async def choose_pool(self, request: Request, *, require_agent: bool, fail_fast: bool) -> str | None:
        """The pool whose lane takes the request, or None for the shared queue. Raises `TaskError`.

        With `fail_fast` it is refused while every instance's breaker is open.
        """
        if not self._directory.acquainted.is_set():
            # Without this wait a short-lived client would know no weights, and a canary would get half its tasks.
            await self._directory.acquainted.wait()
        await self.resolve(request)
        if request.agent or require_agent:
            await self._require_instance(request)
        if request.not_before:
            await self.require_queue(request)
        providers = self._directory.providers.get(request.capability)
        if fail_fast and providers and providers.all_breakers_open and not self._directory.warm:
            await self._directory.warmed()  # a healthy instance may not have answered yet
            providers = self._directory.providers.get(request.capability)
        if not providers:
            return None
        if fail_fast and providers.all_breakers_open:
            message = (
                f"Every instance of `{request.capability}` keeps failing, and has stopped taking tasks. "
            )
            raise rejection(
                request, "circuit_open", message + "Try again soon, or `submit` to queue the task."
            )
        return providers.choose(request.agent)

    async def _require_instance(self, request: Request) -> None:
        def present() -> bool:
            providers = self._directory.providers.get(self._directory.resolve(request.capability))
            return bool(providers and (not request.agent or providers.choose(request.agent)))

        if not present():
            await self._directory.expect(present)
        request.capability = self._directory.resolve(request.capability)
        if not present():
            await self.require_queue(request)
            providers = self._directory.providers.get(request.capability)
            wanted = f" of `{request.agent}`" if request.agent else ""
            advice = f"Live: {', '.join(sorted(providers.pools))}." if providers else "Start a worker for it."
            raise rejection(
                request, "no_agent", f"No live instance{wanted} offers `{request.capability}`. {advice}"
            )

    async def require_queue(self, request: Request) -> None:
        """The ladder and the store accept any name, and know no aliases, so both are settled before them."""
        if request.capability in self._directory.providers:
            return
        request.capability = (await self._stored_names()).get(request.capability, request.capability)
        if await self._fabric.transport.depth(self._fabric.topology.shared_queue(request.capability)) is None:
            await self._directory.warmed()
            request.capability = self._directory.resolve(request.capability)
            if request.capability not in self._directory.providers:
                raise await self.not_found(request)

    async def not_found(self, request: Request) -> TaskError:
        name = request.capability
        hint = did_you_mean(name.lower(), [*self._directory.names(), *await self._stored_names()])
        if not hint and not self._fabric.has_store:
            await self._directory.warmed()
            hint = did_you_mean(name.lower(), self._directory.names())
        if name == ROUTE:
            hint = " Start `reach router` to route by meaning."
        hint = hint or " Start a worker that offers it; `reach capabilities` lists what there is."
        return rejection(request, "capability_not_found", f"No capability `{name:.120}`.{hint}")

    async def _stored_names(self) -> dict[str, str]:
        with suppress(ReachError, TimeoutError):  # a call needs no store
            async with asyncio.timeout(1):
                return await (await self._fabric.store()).entries("names")
        return {}

    def note_waiting(self, request: Request) -> None:
        """Say, at most now and then, that a call waits for a capability that nobody serves."""
        name = request.capability
        if name not in self._directory.providers and self._warned.get(name, 0) < time.monotonic():
            self._warned[name] = time.monotonic() + 30
            self._fabric.background.spawn(self._warn_if_absent(name, request.task_id))

    async def _warn_if_absent(self, name: str, task_id: str) -> None:
        await self._directory.expect(lambda: self._directory.resolve(name) in self._directory.providers)
        if self._directory.resolve(name) in self._directory.providers:
            del self._warned[name]
        else:
            log.warning("no live instance; the task waits in the queue", capability=name, task_id=task_id)
