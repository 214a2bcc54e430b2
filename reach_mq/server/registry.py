"""HTTP agents. The store has their registrations, and every gateway runs a worker for each."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import cache
from typing import Any, Self

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from pydantic_core import to_json

from reach_mq.agents.agent import Agent
from reach_mq.background import Background
from reach_mq.manifest.build import http_agent
from reach_mq.manifest.document import Document
from reach_mq.manifest.endpoint import check_url
from reach_mq.manifest.model import Manifest
from reach_mq.protocol.errors import ConfigError, ReachError
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.names import POOL_PART, digest
from reach_mq.server.outbound import AllowList, Outbound
from reach_mq.store.base import Store
from reach_mq.worker.runtime import WorkerRuntime

log = get_logger("reach_mq.gateway")

MAX_AGENTS = 100  # each costs every gateway a connection to the broker
MAX_MANIFEST_BYTES = 256 * 1024
ROUND = 1.0
# A heartbeat has an entry of its own, so that one that crosses a removal cannot bring the agent back.
HEARD = ".heard"


@cache
def manifest_schema() -> dict[str, Any]:
    """A manifest as it may be posted: with no `handler`, and a lone name wherever a list of them may be."""
    schema = Manifest.model_json_schema()
    entry = schema.pop("$defs")["Entry"]
    schema["properties"]["capabilities"]["items"] = entry
    for keys in (schema["properties"], entry["properties"]):
        del keys["handler"], keys["isolate"], keys["durable"], keys["a2a"], keys["skill"]
        keys["route_key"]["items"] |= {"pattern": r"^[a-z0-9_-]+(\.[a-z0-9_-]+)*$", "maxLength": 100}
        for key in ("route_key", "calls", "examples"):
            keys[key] = {"anyOf": [keys[key]["items"], keys[key]]}
    for key in ("name", "version"):
        schema["properties"][key]["pattern"] = f"^{POOL_PART}$"
    schema["anyOf"] = [{"required": ["route_key", "endpoint"]}, {"required": ["capabilities"]}]
    return schema


class Registry:
    def __init__(
        self,
        store: Store,
        allowed: AllowList,
        outbound: Outbound,
        new_worker: Callable[[Agent], WorkerRuntime],
        silence: float,
    ) -> None:
        self._store, self._allowed, self._outbound, self._new_worker = store, allowed, outbound, new_worker
        self.silence = silence
        self._workers: dict[str, AsyncExitStack] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        self._unfit: set[str] = set()
        self._listening_since: float | None = None
        self._changing = asyncio.Lock()
        self._chores = Background()

    async def __aenter__(self) -> Self:
        await self._follow_store()
        self._chores.every(ROUND, self._follow_store)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._chores.close()
        for agent_id in list(self._workers):
            self._stop(agent_id)
        await asyncio.gather(*self._leaving)

    async def register(self, data: dict[str, Any]) -> str:
        """The same manifest gets the same id, so an agent that restarts is not counted twice."""
        if len(to_json(data)) > MAX_MANIFEST_BYTES:
            raise ReachError("too_large", f"A manifest may have {MAX_MANIFEST_BYTES:,} bytes at most.")
        agent, agent_id = await self._build(data), digest(self._store.id, data)
        async with self._changing:
            entries = await self._store.entries("http_agents")
            if agent_id not in entries and len(_manifests(entries)) >= MAX_AGENTS:
                raise ReachError("too_many_agents", f"{MAX_AGENTS} agents are registered. Remove one first.")
            await self._start(agent_id, agent)  # first, because it may refuse the agent's names
            await self._store.put("http_agents", agent_id + HEARD, await self._store.now())
            await self._store.put("http_agents", agent_id, data)
        return agent_id

    async def heartbeat(self, agent_id: str) -> None:
        await self._require(agent_id)
        await self._store.put("http_agents", agent_id + HEARD, await self._store.now())

    async def remove(self, agent_id: str) -> None:
        async with self._changing:
            await self._require(agent_id)
            await self._forget(agent_id)
            self._stop(agent_id)
        if self._leaving:  # long enough to stop consuming; running tasks finish behind the answer
            await asyncio.wait(self._leaving, timeout=1)

    async def _require(self, agent_id: str) -> None:
        if agent_id not in _manifests(await self._store.entries("http_agents")):
            raise ReachError("agent_not_found", "No such agent. It may have expired: register it again.")

    async def _forget(self, agent_id: str) -> None:
        await self._store.put("http_agents", agent_id, None)
        await self._store.put("http_agents", agent_id + HEARD, None)

    async def _follow_store(self) -> None:
        async with self._changing:
            since, self._listening_since = self._listening_since, None  # an outage starts it anew
            entries, now = await self._store.entries("http_agents"), await self._store.now()
            since = self._listening_since = since or now
            heard = {
                name.removesuffix(HEARD): entries.get(name.removesuffix(HEARD) + HEARD, 0) for name in entries
            }
            silent = {agent_id for agent_id, at in heard.items() if now - at > self.silence}
            # Heartbeats cannot arrive while no gateway is up. So a silent agent is stopped at once, but is
            # forgotten only after this gateway has listened for a whole `silence`.
            if now - since > self.silence:
                for agent_id in silent:
                    await self._forget(agent_id)
            await self._run_only(
                {name: data for name, data in _manifests(entries).items() if name not in silent}
            )

    async def _run_only(self, live: dict[str, Any]) -> None:
        for agent_id in self._workers.keys() - live.keys():
            self._stop(agent_id)
        self._unfit &= live.keys()
        for agent_id in live.keys() - self._workers.keys():
            await self._adopt(agent_id, live[agent_id])

    async def _adopt(self, agent_id: str, data: dict[str, Any]) -> None:
        try:
            await self._start(agent_id, await self._build(data))
        except ReachError as error:
            if agent_id not in self._unfit:
                log.warning("registered agent not served", agent=data.get("name"), reason=error.message)
            self._unfit.add(agent_id)

    async def _build(self, data: dict[str, Any]) -> Agent:
        manifest = Document("manifest", data).validate(Manifest)
        agent = http_agent(manifest, self._outbound)
        # The model has the better messages, but takes "3" for 3, as a YAML file needs.
        if misfit := best_match(Draft202012Validator(manifest_schema()).iter_errors(data)):
            expected = f"{misfit.validator} {misfit.validator_value}"  # its own message quotes the value
            raise ConfigError(f"`{misfit.json_path[2:]:.200}` must have {expected:.200}. See /openapi.json.")
        for endpoint in {entry.endpoint for entry in manifest.entries().values()}:
            await self._allowed.check(check_url(endpoint or ""))
        return agent

    async def _start(self, agent_id: str, agent: Agent) -> None:
        if agent_id not in self._workers:
            stack = AsyncExitStack()
            await stack.enter_async_context(self._new_worker(agent))
            self._workers[agent_id] = stack

    def _stop(self, agent_id: str) -> None:
        if worker := self._workers.pop(agent_id, None):
            leaving = asyncio.create_task(worker.aclose())
            self._leaving.add(leaving)
            leaving.add_done_callback(self._leaving.discard)


def _manifests(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if not name.endswith(HEARD)}
