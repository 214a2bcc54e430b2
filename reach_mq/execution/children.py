"""Tasks that a handler asks for: what they inherit, and the guards on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from reach_mq.agents.agent import Agent
from reach_mq.background import retry_while_unavailable
from reach_mq.client.backend import Tracker
from reach_mq.client.broker import BrokerBackend
from reach_mq.client.client import DEFAULT_TIMEOUT
from reach_mq.client.requests import attach_files_in_time, build_request
from reach_mq.client.task import Task
from reach_mq.directory.views import Capability
from reach_mq.execution.child_keys import ChildKeys
from reach_mq.protocol import spaces
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.messages import Reply, Request, TaskError, rejection
from reach_mq.protocol.names import ROUTE, matches
from reach_mq.store.records import Key


class _Submitted(Task):
    """A submitted child. Once the handler has seen it fail, an equal submit gets its key, as with a call."""

    def __init__(self, request: Request, tracker: Tracker, keys: ChildKeys, waiting_for: list[str]) -> None:
        super().__init__(request.task_id, tracker)
        self._request, self._keys, self._waiting_for = request, keys, waiting_for

    async def result(self, timeout: float | None = None) -> Reply:
        self._waiting_for.append(self.id)
        try:
            reply = await super().result(timeout)
        finally:
            self._waiting_for.remove(self.id)
        if not reply.ok:
            self._keys.give_back(self._request, reply)
        return reply


class Children:
    """The children of one attempt."""

    def __init__(
        self,
        agent: Agent,
        backend: BrokerBackend,
        awaited: dict[str, str],
        parent: Request,
    ) -> None:
        """While a call waits, it is listed in `awaited`, which the worker's shutdown reads."""
        self._parent, self._agent, self._allowed = parent, agent.name, agent.calls
        self.backend, self._fabric, self._awaited = backend, backend.fabric, awaited
        self._keys = ChildKeys(parent)
        self.attached = False  # whether it has made a call, which a cancel of the parent must reach
        self.waiting_for: list[str] = []  # the ids of those for whose replies the handler keeps its slot now
        self.used_keys: set[Key] = set()

    @contextmanager
    def awaiting(self, task_id: str, capability: str, *, holds: bool = True) -> Iterator[None]:
        """A durable handler that is about to give up its slot does not hold it."""
        self._awaited[task_id] = capability
        if holds:
            self.waiting_for.append(task_id)
        try:
            yield
        finally:
            self._awaited.pop(task_id, None)
            if holds:
                self.waiting_for.remove(task_id)

    async def call(
        self, capability: str, params: Any, *, require_agent: bool = False, **options: Any
    ) -> Reply:
        options.setdefault("timeout", None if self._parent.deadline else DEFAULT_TIMEOUT)
        try:
            request = await self._request(capability, params, attached=True, **options)
        except TaskError as error:
            return error.reply
        self.attached = True
        with self.awaiting(request.task_id, request.capability), self._keys.returned_on_error(request):
            reply = await self.backend.call(request, require_agent=require_agent)
        if not reply.ok:
            self._keys.give_back(request, reply)
        elif self._ran_on_an_older_worker(reply):
            # That worker has not noted the parent, and this attempt may crash or outlast the child's record.
            store, parent = await self._fabric.store(), (self._parent.capability, self._parent.key)
            await retry_while_unavailable(
                lambda: store.keep_for_parent([(request.capability, request.key)], parent)
            )
        return reply

    def _ran_on_an_older_worker(self, reply: Reply) -> bool:
        """Workers of 0.1.0, and agents in other languages, announce no features."""
        heard = self._fabric.directory.heard.get(reply.instance or "")
        return heard is not None and heard.heartbeat.features is None

    async def submit(
        self,
        capability: str,
        params: Any,
        *,
        expires: float | None = None,
        reply: bool = True,
        transaction: object = None,
        require_agent: bool = False,
        **options: Any,
    ) -> Task:
        request = await self._request(capability, params, timeout=expires, **options)
        with self._keys.returned_on_error(request):
            # An outage is not the handler's failure. The attempt's own timeout bounds the wait.
            tracker = await retry_while_unavailable(
                lambda: self.backend.submit(
                    request, reply=reply, require_agent=require_agent, transaction=transaction
                )
            )
        if transaction is not None:
            self._keys.give_back(request)  # it may be rolled back, and its repetition must then get its key
        return _Submitted(request, tracker, self._keys, self.waiting_for)

    async def discover(self, prefix: str) -> list[Capability]:
        return await self.backend.discover(prefix)

    async def within_reach(self) -> list[Capability]:
        above = {*self._parent.path, self._parent.capability}
        live = [each for each in await self.discover("") if each.name not in above]
        return [each for each in live if any(matches(pattern, each.name) for pattern in self._allowed)]

    async def _request(self, capability: str, params: Any, **options: Any) -> Request:
        request = await self.build(capability, params, **options)
        request.idempotency_key = request.idempotency_key or self._keys.take(request)
        with self._keys.returned_on_error(request):
            await self.check(request)
        self.used_keys.add((request.capability, request.key))
        return request

    async def build(self, capability: str, params: Any, *, new_path: bool = False, **options: Any) -> Request:
        """The request with all that it inherits, but without a key unless it was given one. Raises `TaskError`."""
        parent, fabric = self._parent, self._fabric
        for inherited in ("priority", "trace_id"):
            if options.get(inherited) is None:
                options[inherited] = getattr(parent, inherited)
        added = options.pop("meta", None) or {}
        if not isinstance(added, Mapping):
            raise ConfigError(f"`meta` is a mapping of strings to strings, not a {type(added).__name__}.")
        request = build_request(
            capability,
            params,
            limit=fabric.settings.max_message_bytes,
            clock=fabric.now,
            parent_id=parent.task_id,
            parent_recorded=True,
            called_by=self._agent,
            path=[parent.capability] if new_path else [*parent.path, parent.capability],
            meta={**added, **(parent.meta or {})},
            **options,
        )
        if parent.space:
            spaces.enter(request, parent.space)
        if request.attached and parent.deadline:
            request.deadline = min(parent.deadline, request.deadline or parent.deadline)
        refuse_changed_meta(request, added)
        if request.requires:  # A key follows from the params, so those must have their final form.
            await attach_files_in_time(request, fabric.storage, fabric.now)
        if request.idempotency_key:
            request.step = None  # an explicit key is checked against its params, like any other
        return request

    async def check(self, request: Request) -> None:
        """Resolve its capability, and guard it. It must have its key. Raises `TaskError`."""
        asked = request.capability
        await self.backend.routing.resolve(request)
        if refusal := self._guard(asked, request):
            self._fabric.events.about(request, "refused", code=refusal.code)
            raise refusal
        if request.step and self._parent.variant:
            store = await self._fabric.store()
            if (key := await retry_while_unavailable(lambda: store.key_for(request))) != request.key:
                request.first_key, request.idempotency_key = request.key, key

    def _guard(self, asked: str, request: Request) -> TaskError | None:
        name, max_depth = request.capability, self._fabric.settings.max_depth
        path = " → ".join([*request.path, name])
        if name != ROUTE and not any(matches(a, name) or matches(a, asked) for a in self._allowed):
            message = (
                f"{path}: the agent `{self._agent}` may not call `{name}`. Add it to the agent's `calls`."
            )
            return rejection(request, "forbidden", message)
        if request.attached and name in request.path:
            message = f"{path} is a loop, which could wait for itself. Break it, or use `ctx.submit`."
            return rejection(request, "call_loop", message)
        if len(request.path) > max_depth:
            message = f"{path} is more than {max_depth} calls deep. Flatten it, or raise REACH_MAX_DEPTH."
            message += "" if request.attached else " Work that hands on to itself takes `new_path=True`."
            return rejection(request, "too_deep", message)
        return None


def refuse_changed_meta(child: Request, added: Mapping[str, str]) -> None:
    """`child` has its parent's meta laid over what was `added`. Raises `TaskError`."""
    if changed := [key for key, value in added.items() if child.meta and child.meta[key] != value]:
        message = f"A child inherits `{changed[0]:.100}` in `meta`, and cannot change it. Use another key."
        raise rejection(child, "forbidden", message)
