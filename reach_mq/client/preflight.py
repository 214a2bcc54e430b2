"""Tries what a task needs, so that a fault in the set-up is named before any task hangs on it."""

from __future__ import annotations

from reach_mq.client.link import Link


async def check(link: Link) -> None:
    """Raises `ConfigError` for what can never work, and `Unavailable` for what does not work now."""
    await (await link.store()).check()
