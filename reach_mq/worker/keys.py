"""The keys of an attempt's children. Every attempt derives the same, so it skips what has succeeded."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from reach_mq.protocol.messages import Request, rejection
from reach_mq.protocol.names import digest


class ChildKeys:
    def __init__(self, parent: Request) -> None:
        self._parent = parent
        self._occurrences: Counter[str] = Counter()
        self._spare: defaultdict[str, list[str]] = defaultdict(list)
        self._steps: dict[str, str] = {}  # the digest of each step's params, unless it has failed
        self._lent: dict[str, str] = {}  # by task id: what its key was made from

    def take(self, child: Request) -> str:
        """Raises `TaskError` for a step that would get the result of another call of this attempt."""
        origin = (self._parent.capability, self._parent.key, child.capability)
        same = self._lent[child.task_id] = digest(*origin, child.step or child.params)
        if child.step:
            params = digest(child.params)
            if self._steps.setdefault(same, params) != params:
                message = (
                    f"This attempt has used the step `{child.step}` with other params. "
                    'Give each call its own, as in `step=f"item-{index}"`.'
                )
                raise rejection(child, "idempotency_conflict", message)
            return same
        if self._spare.get(same):
            return self._spare[same].pop()
        self._occurrences[same] += 1
        return digest(same, self._occurrences[same])

    def give_back(self, child: Request) -> None:
        """The call failed, so a handler's own retry of it must get the same key.

        Under a new one, the next attempt would run the failed key again before it came to the success.
        """
        if same := self._lent.pop(child.task_id, None):
            if child.step:
                self._steps.pop(same, None)
            else:
                self._spare[same].append(child.key)

    @contextmanager
    def returned_on_error(self, child: Request) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.give_back(child)
            raise
