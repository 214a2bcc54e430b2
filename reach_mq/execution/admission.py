"""Decides whether a task is for this worker, and where it goes if it is not."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from reach_mq.background import retry_while_unavailable
from reach_mq.directory.directory import Directory
from reach_mq.execution import peers
from reach_mq.execution.attempt import Shutdown
from reach_mq.execution.backlog import Backlog
from reach_mq.execution.capability import ServedCapability
from reach_mq.execution.observer import Observer
from reach_mq.files.sending import renew_files
from reach_mq.files.storage import Storage
from reach_mq.protocol.codec import OVERHEAD_BYTES
from reach_mq.protocol.control import FEATURES, State
from reach_mq.protocol.errors import FileGone, ReachError, upgrade_needed
from reach_mq.protocol.messages import ErrorInfo, Request, utc_now
from reach_mq.protocol.names import in_pool
from reach_mq.settings import Settings
from reach_mq.store.base import Store
from reach_mq.store.records import Again, End, UnreadableRecord
from reach_mq.topology import SHARED_QUEUE


@dataclass(slots=True)
class ToClaim:
    """The task is this worker's to claim.

    A task that must be refused is claimed too, with a `refusal`. Only the store knows whether it has already
    ended or runs elsewhere, and then it is not refused.
    """

    arguments: dict[str, Any]
    refusal: ErrorInfo | None = None
    too_late: bool = False  # others wait, and it is not expected to finish by its deadline


def fix_deadline(request: Request) -> None:
    """`timeout_ms` counts from first receipt, so it must not start again with each copy."""
    if request.timeout_ms is not None and not request.deadline:
        request.deadline = utc_now() + timedelta(milliseconds=request.timeout_ms)


class Admission:
    def __init__(
        self,
        capability: ServedCapability,
        settings: Settings,
        directory: Directory,
        store: Store,
        storage: Storage,
        backlog: Backlog,
        observer: Observer,
        *,
        directed_only: Callable[[], State | None],
        shutdown: Shutdown,
        awaited_children: Container[str],
        can_wait_for_store: Callable[[], bool],
    ) -> None:
        """`directed_only` says why only directed tasks are taken, if that is so."""
        self._capability, self._directory, self._store, self._backlog = capability, directory, store, backlog
        self._storage, self._directed_only = storage, directed_only
        self._shutdown, self._awaited_children = shutdown, awaited_children
        self._observer, self._can_wait_for_store = observer, can_wait_for_store
        self._max_depth, self.max_message_bytes = settings.max_depth, settings.max_message_bytes
        self.largest_message = settings.max_message_bytes + OVERHEAD_BYTES

    async def admit(self, request: Request, size: int) -> ToClaim | End | Again:
        """`size` is that of the message. A task for another worker is passed on, unless it has ended."""
        capability = self._capability
        if request.requires and not FEATURES.issuperset(request.requires):
            return await self._leave_to_a_later_version(request)
        if request.agent and not in_pool(request.agent, capability.pool):
            return await self._pass_to_its_agent(request)
        if self._shutdown.begun and request.task_id not in self._awaited_children:
            # A stopping worker reads its queue only for children that its handlers wait for.
            # The delay takes this task out of the queue, so that those can get past it.
            return Again(0.5, pools=capability.way_back(request))
        if not request.agent and (directed_only := self._directed_only()):
            others_cannot_run_it = request.refused_by or request.requires
            if not (directed_only == "standby" and others_cannot_run_it):
                return Again(pools=[SHARED_QUEUE])
        too_deep = len(request.path) > self._max_depth + 1  # a callback lies one level below its task
        if too_deep or size > self.largest_message:
            return ToClaim(arguments={}, refusal=self._over_a_limit(size))
        if (request.requires or request.meta) and not await self._store_is_upgraded():
            if request.requires:
                unmet = ErrorInfo(code="upgrade_needed", message=upgrade_needed(request.requires))
                return ToClaim(arguments={}, refusal=unmet)
            request.meta = None  # its producer does not insist, and 0.1.0 would ignore it too
        if request.has_files and (refusal := await self._renew_files(request)):
            return ToClaim(arguments={}, refusal=refusal)
        try:
            arguments = capability.handler.bind(request.params)
        except ReachError as error:
            refusal = ErrorInfo(code=error.code, message=error.message)
            return await self._offer_to_another_release(request) or ToClaim(arguments={}, refusal=refusal)
        return ToClaim(arguments, too_late=await self._backlog.leaves_no_time_for(request))

    async def _store_is_upgraded(self) -> bool:
        return await retry_while_unavailable(self._store.upgraded, self._can_wait_for_store)

    async def _renew_files(self, request: Request) -> ErrorInfo | None:
        """Gives the refusal if one of them is gone."""
        if self._storage.is_set:
            try:
                await renew_files(request.params, self._storage)
            except FileGone as error:
                return ErrorInfo(code=error.code, message=error.message)
            except ReachError:
                pass  # the handler meets this when it reads, and its retries then apply
        return None

    def _over_a_limit(self, size: int) -> ErrorInfo:
        if size > self.largest_message:
            message = f"The message has {size:,} bytes and the limit is {self.max_message_bytes:,}."
            return ErrorInfo(code="too_large", message=f"{message} See REACH_MAX_MESSAGE_BYTES.")
        message = f"The task is more than {self._max_depth} calls deep. See REACH_MAX_DEPTH."
        return ErrorInfo(code="too_deep", message=message)

    async def _pass_to_its_agent(self, request: Request) -> End | Again:
        providers = self._directory.providers.get(request.capability)
        pool = providers.choose(request.agent) if providers else None
        decision = await self._unless_ended(request, Again(0.125 if pool else 2, pools=[pool]))
        if not pool and request.agent and isinstance(decision, Again):
            self._observer.stranded(request.agent)
        return decision

    async def _offer_to_another_release(self, request: Request) -> End | Again | None:
        """None if every live release has refused the params."""
        ours = peers.release_name(self._capability.pool, self._capability.description.digest)
        is_first_look = ours not in (request.refused_by or ())
        request.refused_by = sorted({*(request.refused_by or ()), ours})
        await self._directory.warmed()
        if not (peer := peers.not_yet_asked(self._directory, request)):
            return None
        decision = await self._unless_ended(request, self._to_peer(peer))
        if is_first_look and isinstance(decision, Again):
            self._observer.passed_on(request)
        return decision

    async def _leave_to_a_later_version(self, request: Request) -> End | Again:
        if peer := peers.honouring(self._directory, request):
            onward = self._to_peer(peer)
        else:
            onward = Again(2, pools=self._capability.way_back(request))
            self._observer.unsupported(request)
        try:
            # That version may keep more in a record than we would, so we make one only to end the task.
            return await self._unless_ended(request, onward, make_record=request.seconds_left() == 0)
        except UnreadableRecord:
            return onward

    def _to_peer(self, peer: peers.Peer) -> Again:
        # Where the task may come straight back to us, a delay keeps it from spinning.
        if not peer.reads_lane:
            delay = 1.0  # a lane that nobody reads is emptied into the shared queue
        elif peer.pool == self._capability.pool:
            delay = 0.125  # we read that lane too
        else:
            delay = 0
        return Again(delay, pools=[peer.pool], ahead=True)

    async def _unless_ended(
        self, request: Request, onward: Again, *, make_record: bool = True
    ) -> End | Again:
        """The task is for another worker. It circles until that one has it, or until it has ended."""
        fix_deadline(request)
        record = await retry_while_unavailable(
            lambda: self._store.review(request.task_id, request if make_record else None),
            self._can_wait_for_store,
        )
        return (record and record.end_for(request)) or onward
