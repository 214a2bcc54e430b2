"""Decides whether a task is for this worker, and where it goes if it is not."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from reach_mq.background import persist
from reach_mq.protocol.codec import ENVELOPE
from reach_mq.protocol.control import FEATURES
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.messages import ErrorInfo, Request, utc_now
from reach_mq.protocol.names import in_pool
from reach_mq.store.records import Record, UnreadableRecord
from reach_mq.worker import peers
from reach_mq.worker.job import Forward, Job
from reach_mq.worker.observer import Observer
from reach_mq.worker.station import Station


def fix_deadline(request: Request) -> None:
    """`timeout_ms` counts from first receipt, so it must not start again with each copy."""
    if request.timeout_ms is not None and not request.deadline:
        request.deadline = utc_now() + timedelta(milliseconds=request.timeout_ms)


class Admission:
    def __init__(self, station: Station, observer: Observer) -> None:
        self.station, self.site, self.observer = station, station.site, observer
        self.link, self.store = self.site.link, self.site.store

    async def admit(self, job: Job) -> Forward | Record | None:
        """None if the task is ours to claim. A record if it is another's, but has ended meanwhile."""
        request, station, directory = job.request, self.station, self.link.directory
        if request.requires and not FEATURES.issuperset(request.requires):
            return await self._leave_to_a_later_version(job)
        if request.agent and not in_pool(request.agent, station.pool):
            providers = directory.providers.get(request.capability)
            pool = providers.choose(request.agent) if providers else None
            return await self._unless_ended(job, Forward(0.125 if pool else 2, pool))
        if self.site.stopping and request.task_id not in self.site.awaited:
            return Forward(
                0.5, self.station.lane_for(request)
            )  # out of the way of the children that we still owe
        if not request.agent and station.reserved:
            others_cannot = request.refused_by or request.requires
            if not (others_cannot and station.reserved == "standby"):
                return Forward()
        try:
            job.arguments = self._bind(job)
        except ReachError as error:
            job.refusal = ErrorInfo(code=error.code, message=error.message)
            return await self._offer_to_another_release(job) if error.code == "invalid_params" else None
        job.too_late = await station.backlog.leaves_no_time_for(request)
        return None

    def _bind(self, job: Job) -> dict[str, Any]:
        """The handler's arguments. Raises `ReachError` for a task that must be refused."""
        max_depth = self.link.settings.max_depth
        if too_large := self.oversize(job):
            raise ReachError("too_large", too_large)
        if len(job.request.path) > max_depth + 1:  # a callback lies one below its task
            raise ReachError(
                "too_deep", f"The task is more than {max_depth} calls deep. See REACH_MAX_DEPTH."
            )
        return self.station.handler.bind(job.request.params)

    async def _offer_to_another_release(self, job: Job) -> Forward | Record | None:
        """None if every live release has refused the params."""
        request, station = job.request, self.station
        ours = peers.release_name(station.pool, station.description.digest)
        request.refused_by = sorted({*(request.refused_by or ()), ours})
        await self.link.directory.warmed()
        peer = peers.not_yet_asked(self.link.directory, request)
        return await self._unless_ended(job, self._forward_to(peer)) if peer else None

    async def _leave_to_a_later_version(self, job: Job) -> Forward | Record:
        request = job.request
        peer = peers.honouring(self.link.directory, request)
        if not peer:
            self.observer.unsupported(request)
        onward = self._forward_to(peer) if peer else Forward(2, self.station.lane_for(request))
        try:
            # That version may keep more in a record than we would, so we make one only to end the task.
            return await self._unless_ended(job, onward, make_record=request.seconds_left() == 0)
        except UnreadableRecord:
            return onward

    def _forward_to(self, peer: peers.Peer) -> Forward:
        # We read our own pool's lane too, and one that nobody reads is emptied into our queue. Both would spin.
        delay = 1 if not peer.reads_lane else 0.125 if peer.pool == self.station.pool else 0
        return Forward(delay, peer.pool, first=True)

    async def _unless_ended(self, job: Job, onward: Forward, *, make_record: bool = True) -> Forward | Record:
        """The task is for another worker. It circles until that one has it, or until it has ended."""
        request = job.request
        fix_deadline(request)
        record = await persist(
            lambda: self.store.review(request.task_id, request if make_record else None), self.site.can_wait
        )
        return record if record and record.reply else onward

    def oversize(self, job: Job) -> str | None:
        size, limit = len(job.delivery.message.body), self.link.settings.max_message_bytes
        if size <= limit + ENVELOPE:
            return None
        return f"The message has {size:,} bytes and the limit is {limit:,}. See REACH_MAX_MESSAGE_BYTES."
