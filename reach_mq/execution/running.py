"""What the capabilities of one worker know of each other's tasks."""

from __future__ import annotations

from dataclasses import dataclass, field

from reach_mq.execution.attempt import Attempt


@dataclass
class RunningTasks:
    # The first two are keyed by the token of the claim.
    attempts: dict[str, Attempt] = field(default_factory=dict)
    suspect_traces: dict[str, str] = field(default_factory=dict)
    # The capability of each child that a handler here is waiting for, by the child's task id.
    awaited_children: dict[str, str] = field(default_factory=dict)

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
