"""The keys of an attempt's children. Every attempt derives the same, so it skips what has succeeded."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from reach_mq.protocol.messages import Reply, Request, Status, rejection
from reach_mq.protocol.meta import public, tenant_of
from reach_mq.protocol.names import digest


class ChildKeys:
    def __init__(self, parent: Request, within: str | None = None) -> None:
        """`within` is the step of a durable handler that asks for them."""
        self._parent, self._within = parent, () if within is None else ("within", within)
        self._occurrences: Counter[str] = Counter()
        # The keys of calls that have failed. One goes only to a call with the same meta, which may name a user.
        self._spare: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        # The digests of each step's params and meta, unless it has failed.
        self._steps: dict[str, tuple[str, str]] = {}
        self._failed_with: defaultdict[str, list[str]] = defaultdict(list)  # those of its runs that failed
        self._lent: dict[str, str] = {}  # by task id: what its key was made from

    def take(self, child: Request) -> str:
        """Raises `TaskError` for a step that would get the result of another call of this attempt."""
        if child.step:
            return self._take_for_step(child)
        call = self._lent[child.task_id] = digest(*self._origin(child), child.params)
        if spare := self._spare.get((call, self._for_whom(child))):
            return spare.pop()
        # Equal calls of one attempt are different children, so each gets its number.
        self._occurrences[call] += 1
        return digest(call, self._occurrences[call])

    def _take_for_step(self, child: Request) -> str:
        key, params = digest(*self._origin(child), child.step), digest(child.params)
        use = params, self._for_whom(child)
        if self._steps.setdefault(key, use) != use:
            message = (
                f"This attempt has used the step `{child.step}` with other params or meta. "
                'Give each call its own, as in `step=f"item-{index}"`.'
            )
            raise rejection(child, "idempotency_conflict", message)
        self._lent[child.task_id] = key
        # A step that is repeated with other params keeps its key, but its own steps may need new ones.
        # The variant is a count and no digest, because the next attempt may word the same params differently.
        failed_with = self._failed_with.get(key, [])
        repeats_the_last = bool(failed_with) and failed_with[-1] == params
        changes = len(failed_with) - 1 if repeats_the_last else len(failed_with)
        if changes or self._parent.variant:
            child.variant = [*(self._parent.variant or ()), changes]
        return key

    def _for_whom(self, child: Request) -> str:
        return digest(public(child.meta)) if child.meta else ""

    def _origin(self, child: Request) -> tuple[str, ...]:
        parent = self._parent
        origin = parent.capability, parent.first_key or parent.key, child.capability, *self._within
        # A parent may make the same call for several tenants, and a key can belong to only one of them.
        tenant = tenant_of(child.meta)
        return origin if tenant is None or tenant == tenant_of(parent.meta) else (*origin, tenant)

    def give_back(self, child: Request, reply: Reply | None = None) -> None:
        """The call failed, so a handler's own retry of it must get the same key.

        Under a new one, the next attempt would run the failed key again before it came to the success.
        """
        if not (call := self._lent.pop(child.task_id, None)):
            return
        if not child.step:
            self._spare[call, self._for_whom(child)].append(child.key)
            return
        self._steps.pop(call, None)
        params = digest(child.params)
        if reply and reply.status is not Status.REJECTED and params not in self._failed_with[call][-1:]:
            self._failed_with[call].append(params)

    @contextmanager
    def returned_on_error(self, child: Request) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.give_back(child)
            raise
