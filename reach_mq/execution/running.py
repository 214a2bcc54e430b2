"""What the capabilities of one worker know of each other's tasks."""

from __future__ import annotations

import math
import time
import traceback
from dataclasses import dataclass, field
from typing import Protocol

from reach_mq.agents.policy import Policy
from reach_mq.execution import busy_threads
from reach_mq.execution.attempt import Attempt
from reach_mq.execution.busy_threads import BusyThreads
from reach_mq.execution.frames import frames_of


@dataclass(slots=True)
class Run:
    """An attempt as those see it who watch over the worker."""

    attempt: Attempt
    policy: Policy
    is_async: bool
    threads: BusyThreads = field(default_factory=BusyThreads)

    def hung_at(self, grace: float) -> float:
        """When it counts as hung, by the monotonic clock. A caller who gave up earlier does not make it so."""
        if self.policy.timeout:
            return self.attempt.timed_from + self.policy.timeout + grace
        deadline = self.attempt.record.deadline or math.inf
        return time.monotonic() + deadline - self.attempt.now() + grace

    def stack(self) -> str:
        """Where its threads stand, or else its coroutine."""
        if stacks := self.threads.stacks():
            return "\n".join(stacks)
        frames = frames_of(self.attempt.task) if self.attempt.task else ()
        return "".join(traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames).format())


class RunWatcher(Protocol):
    def began(self, run: Run) -> None: ...
    def ended(self, run: Run) -> None: ...


@dataclass
class RunningTasks:
    watchers: list[RunWatcher] = field(default_factory=list)
    # The next three are keyed by the token of the claim.
    attempts: dict[str, Attempt] = field(default_factory=dict)
    runs: dict[str, Run] = field(default_factory=dict)
    suspect_traces: dict[str, str] = field(default_factory=dict)
    # The capability of each child that a handler here is waiting for, by the child's task id.
    awaited_children: dict[str, str] = field(default_factory=dict)

    def add(self, run: Run) -> None:
        """Call it in the asyncio task that is about to run the attempt."""
        self.attempts[run.attempt.token], self.runs[run.attempt.token] = run.attempt, run
        busy_threads.current.set(run.threads)
        for watcher in self.watchers:
            watcher.began(run)

    def remove(self, attempt: Attempt) -> None:
        self.attempts.pop(attempt.token, None)
        self.suspect_traces.pop(attempt.token, None)
        if run := self.runs.pop(attempt.token, None):
            for watcher in self.watchers:
                watcher.ended(run)

    def has_room_for_suspect(self, trace_id: str) -> bool:
        """Suspects run apart, so that the next crash counts against one of them only.

        Those of one trace may run together, because a parent would otherwise shut out its own child.
        """
        return all(running == trace_id for running in self.suspect_traces.values())

    def awaits_unstarted_child(self, capability: str) -> bool:
        """Whether a handler here waits for a child of this capability that does not run here yet."""
        started = {attempt.request.task_id for attempt in self.attempts.values()}
        children = self.awaited_children.items()
        return any(name == capability and task_id not in started for task_id, name in children)
