"""The worker's side of `benchmarks.sharing`. Times are `time.monotonic()`, which a machine's processes share."""

import asyncio
import time

from reach_mq import Agent

DOCUMENT_SLOTS, ROUND = 16, 0.5  # a round is the seconds that one document takes
MESSAGE_SLOTS = 64  # fewer than the fewest groups, so that their limit leaves no slot empty

agent = Agent("sharing")
message_starts: list[float] = []


async def document() -> float:
    start = time.monotonic()
    await asyncio.sleep(ROUND)
    return start


agent.capability("document", concurrency=DOCUMENT_SLOTS)(document)
agent.capability(
    "document.grouped", concurrency=DOCUMENT_SLOTS, group_by="meta.tenant", per_group=DOCUMENT_SLOTS
)(document)


async def message(conversation: int) -> None:
    message_starts.append(time.monotonic())


agent.capability("message", concurrency=MESSAGE_SLOTS)(message)
agent.capability("message.grouped", concurrency=MESSAGE_SLOTS, group_by="conversation")(message)


@agent.capability("progress")
async def progress() -> tuple[int, float]:
    """How many messages have run, and when the last did."""
    return len(message_starts), message_starts[-1] if message_starts else 0
