"""The budgets of a fake context, which always have room."""

from __future__ import annotations

from reach_mq.protocol.messages import Usage
from reach_mq.store.budgets import Quota


class FakeSpender:
    def __init__(self) -> None:
        self.usage: Usage = {}
        self.pauses: list[tuple[str, float]] = []

    async def admit(self, quota: Quota, estimate: dict[str, float]) -> str:
        return quota.name

    async def settle(self, ticket: str, spent: dict[str, float]) -> None:
        used = self.usage.setdefault(ticket, {})
        used |= {unit: used.get(unit, 0) + amount for unit, amount in spent.items()}

    async def pause(self, budget: str, seconds: float) -> None:
        self.pauses.append((budget, seconds))
