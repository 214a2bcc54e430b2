"""Who has sent a request, and the part of the fabric that is theirs. Every way into the gateway goes through it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from reach_mq.admin.dead import Handled
from reach_mq.admin.overview import TaskInfo
from reach_mq.admin.tokens import Token
from reach_mq.client.backend import Tracker
from reach_mq.client.broker import BrokerBackend
from reach_mq.files import grants
from reach_mq.protocol import spaces
from reach_mq.protocol.codec import explain
from reach_mq.protocol.errors import ConfigError, FileGone, ReachError, did_you_mean
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Request, Wait, rejection
from reach_mq.protocol.names import ROUTE, check_step_name, is_pattern
from reach_mq.server.exposure import Exposure
from reach_mq.store.records import Record

log = get_logger("reach_mq.gateway")

#: Where a request's scope has its visitor. None stands for a stranger.
SCOPE_KEY = "reach.visitor"


@dataclass(frozen=True)
class Visitor:
    """One without a `token` may do everything: it sent REACH_API_TOKEN, or the gateway requires no token."""

    backend: BrokerBackend
    token: Token | None = None
    in_console: bool = False

    @property
    def role(self) -> str:
        return self.token.role if self.token else "admin"

    @property
    def caller(self) -> Token | None:
        return self.token if self.role == "caller" else None

    @property
    def space(self) -> str | None:
        return self.caller.name if self.caller else None

    def sees(self, capability: str) -> bool:
        return not self.caller or self.caller.allows(capability)

    async def admit(self, request: Request) -> None:
        """Give a new task the token's meta and space. Raises `TaskError` if the token may not send it."""
        if self.token and self.token.meta:
            try:
                request.meta = Request(meta=(request.meta or {}) | self.token.meta).meta
            except ValidationError as error:
                raise ConfigError(
                    f"With the meta of your token, there is too much: {explain(error)}."
                ) from None
            request.require("meta")
        if not (caller := self.caller):
            return
        spaces.enter(request, caller.name)
        if request.topic:
            raise rejection(request, "forbidden", "A topic is read by others, so your token may name none.")
        await self._resolve(request)
        if request.capability == ROUTE:
            request.params["among"] = caller.allow
        try:
            await self.check_files(request.params)
        except FileGone as error:
            raise rejection(request, error.code, error.message) from None

    async def _resolve(self, request: Request) -> None:
        """Replace a pattern or an alias by its capability, and check that the token may call that.

        A refusal never names a capability that the token may not see.
        """
        fabric = self.backend.fabric
        if is_pattern(request.capability):
            request.capability = await self.backend.routing.match(request, self.sees)
        if request.capability in fabric.directory.providers and self.sees(request.capability):
            return
        asked, names = request.capability, await (await fabric.store()).entries("names")
        name = names.get(asked) or fabric.directory.resolve(asked)

        def hint() -> str:
            return did_you_mean(asked, [each for each, target in names.items() if self.sees(target)])

        if not self.sees(name):
            raise rejection(request, "forbidden", f"Your token may not call `{asked:.120}`.{hint()}")
        if name not in names:
            await fabric.directory.expect(lambda: name in fabric.directory.providers)
            if name not in fabric.directory.providers:
                raise rejection(request, "capability_not_found", f"No capability `{asked:.120}`.{hint()}")
        request.capability = name

    async def own_task(self, task_id: str) -> str:
        """The id under which it is stored. Another's task is refused just as an unknown one is."""
        if not self.caller:
            return task_id
        for record in await self._records(task_id):
            # A child may be of a capability that the token may not call, so its result is not the token's.
            if record.space == self.space and not record.parent_id:
                return record.task_id
        raise _not_found(task_id)

    async def exposed_task(self, task_id: str, exposure: Exposure) -> Record:
        """For MCP and A2A, where a task of what is not exposed is refused just as an unknown one is."""
        try:
            if exposure.shows(record := await self.backend.track(await self.own_task(task_id)).record()):
                return record
        except ReachError as error:
            if error.code != "task_not_found":
                raise
        raise _not_found(task_id)

    async def _task_to_signal(self, task_id: str, name: str) -> str:
        if not (caller := self.caller):
            return task_id
        records = await self._records(task_id)
        # An id that `/v1/waits` has given must reach that task, even if the token has used the same one itself.
        for record in reversed(records):
            if caller.may_signal(record.capability, name, record.space):
                return record.task_id
        if any(record.space == self.space for record in records):
            message = (
                f"Your token may not send the signal `{name}` to this task. That needs a --signal grant."
            )
            raise ReachError("forbidden", message, task_id=task_id)
        raise _not_found(task_id)

    async def _records(self, task_id: str) -> list[Record]:
        ids = list(dict.fromkeys([spaces.within(self.space, task_id, spaces.LONGEST_ID), task_id]))
        found = await (await self.backend.fabric.store()).records(ids)
        return [found[each] for each in ids if each in found]

    async def shown(self, info: TaskInfo) -> TaskInfo:
        if space := self.space:
            info.idempotency_key = spaces.as_given(space, info.idempotency_key)
            info.group = spaces.as_given(space, info.group)
            info.steps = None  # their values are the handler's own business
            info.waits = info.waits and await self.waits_shown(info.task_id, info.waits)
            await self.grant_files(info)
        return info

    async def waits_shown(self, task_id: str, waits: list[Wait]) -> list[Wait]:
        """A descendant's question is for those who may answer it."""
        granted = await self.may_answer(waits)
        return [
            wait if wait in granted or wait.task_id == task_id else replace(wait, question=None, schema=None)
            for wait in waits
        ]

    async def may_answer(self, waits: list[Wait]) -> list[Wait]:
        """Those among them for which the token has a grant."""
        if not (caller := self.caller) or not waits:
            return waits
        records = await (await self.backend.fabric.store()).records([wait.task_id for wait in waits])
        return [
            wait
            for wait in waits
            if (record := records.get(wait.task_id))
            and caller.may_signal(record.capability, wait.name, record.space)
        ]

    async def check_files(self, data: Any) -> None:
        """Raises `FileGone` for a stored file that the token has neither uploaded nor been given."""
        if self.space:
            await grants.check_all(self.backend.storage, self.space, data)

    async def grant_files(self, data: Any) -> None:
        """For all that is handed to the visitor, which may then download the files in it, and send them on."""
        if self.space:
            await grants.grant_all(self.backend.storage, self.space, data)

    async def cancel(self, task_id: str, follower: Tracker | None = None) -> tuple[Record, Record]:
        """Gives its record from before, and from after. A `follower` of the task learns of the end at once."""
        tracker = self.backend.track(task_id)
        before = await tracker.record()
        await (follower or tracker).cancel()
        if (after := await tracker.record()).cancelled and not before.reply:
            await self.note("cancelled", [task_id])
        return before, after

    async def signal(self, task_id: str, name: str, data: Any) -> tuple[str, bool]:
        """Gives the id under which the task is stored, and False if the same data had been sent before."""
        task_id = await self._task_to_signal(task_id, check_step_name(name, "a signal"))
        await self.check_files(data)
        if is_new := await self.backend.track(task_id).answer(name, data):
            await self.note(f"answered `{name}`", [task_id])
        return task_id, is_new

    async def note_submission(self, task_id: str) -> None:
        """Only an operator's is noted, because a caller's task already names its token in `space`."""
        if self.role == "operator":
            await self.note("submitted", [task_id])

    async def note_letters(self, handled: Sequence[Handled]) -> None:
        for outcome in ("replayed", "purged"):
            await self.note(outcome, [each.task_id for each in handled if each.outcome == outcome])

    async def note(self, action: str, task_ids: Sequence[str]) -> None:
        """Put on these tasks' timelines who has done it."""
        if not (self.token or self.in_console) or not task_ids:
            return
        fabric, by = self.backend.fabric, self.token and self.token.name
        log.info("tasks changed", action=action, by=by, count=len(task_ids), task_id=task_ids[0])
        try:
            async for page in (await fabric.store()).pages(task_ids):
                for record in page:
                    about = {"trace_id": record.trace_id, "capability": record.capability}
                    fabric.events.emit("operated", task_id=record.task_id, name=action, by=by, **about)
        except ReachError as error:  # it is done all the same
            log.warning("a change is missing from the timeline", reason=error.message)

    def note_setting(self, what: str, capability: str = "") -> None:
        if self.token or self.in_console:
            by = self.token and self.token.name
            log.info("setting changed", what=what, by=by)
            self.backend.fabric.events.emit("operated", capability=capability, detail=what, by=by)


def _not_found(task_id: str) -> ReachError:
    message = (
        f"No task `{task_id:.200}` on which your token may do this. Check the id, and a signal's name. "
        "A task is kept only for a while after it has ended."
    )
    return ReachError("task_not_found", message, task_id=task_id)
