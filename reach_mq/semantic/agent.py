"""The agent behind `reach router`. It only decides; callers make the calls, so their allow-lists hold."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from pydantic import Field

from reach_mq.agents.agent import Agent, BuiltinAgent
from reach_mq.client.client import Client
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Route
from reach_mq.protocol.names import ROUTE, matches
from reach_mq.semantic.router import MAX_CHARACTERS, Router

log = get_logger("reach_mq.router")


class _Follower:
    """Keeps a router in step with the directory."""

    def __init__(self, router: Router, client: Client) -> None:
        self._router, self._client = router, client
        self._catalogue: list[dict[str, Any]] | None = None
        self._learning = threading.Lock()

    async def current(self) -> Router:
        catalogue = [
            {"name": each.name, "description": each.description, "examples": each.examples}
            for each in await self._client.discover()
            if each.text_param and not each.name.startswith("reach.")
        ]
        return await asyncio.to_thread(self._learn, catalogue)

    def _learn(self, catalogue: list[dict[str, Any]]) -> Router:
        # All of it in the thread, so that the work is kept even if the caller gives up waiting.
        with self._learning:
            if catalogue != self._catalogue:
                self._router = self._router.with_capabilities(catalogue)
                self._catalogue = catalogue
                log.info("catalogue learnt", capabilities=len(catalogue))
            return self._router


def router_agent(router: Router, client: Client) -> Agent:
    """Offer `reach.route` with the model and threshold of `router`, over what `client` discovers."""
    follower = _Follower(router, client)

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        await follower.current()
        yield

    agent = BuiltinAgent("router", lifespan=lifespan)

    @agent.capability(ROUTE, concurrency=4, text_param=False)
    async def route(
        text: Annotated[str, Field(max_length=MAX_CHARACTERS)],
        split: bool = False,
        among: Annotated[
            list[str] | None, Field(description="Only routes that match one of these patterns.")
        ] = None,
    ) -> list[Route]:
        """Name the capabilities that fit a text."""
        router = await follower.current()
        routes = await asyncio.to_thread(router.route, text, split)
        patterns = ["*"] if among is None else among
        return [each for each in routes if any(matches(pattern, each.capability) for pattern in patterns)]

    return agent
