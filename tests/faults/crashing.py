"""A worker that ends its own process just after the step that CRASH_AFTER names.

Without that setting it is sound. It offers the capabilities in OFFER, each named for how its handler ends.
"""

import inspect
import os
from functools import wraps

from reach_mq import Agent, Context, Retry
from reach_mq.execution.executor import Executor
from reach_mq.execution.replies import ReplySender
from tests.faults.journal import Journal

EXIT_CODE = 77
STEPS = {
    "claim": (Executor, "claim"),
    "run": (Executor, "run"),
    "decide": (Executor, "decide"),
    "record": (Executor, "record"),
    "dead_letter": (ReplySender, "_dead_letter"),
    "topic": (ReplySender, "_publish_to_reader"),  # the first of its two calls
    "publish": (Executor, "publish"),
}

agent = Agent("crashing")
journal = Journal()
step = os.environ.get("CRASH_AFTER")


async def handler(ending: str, ctx: Context) -> str:
    with journal.run(ctx) as run:
        if step == "effect":
            os._exit(EXIT_CODE)
        if ending == "retries" and ctx.attempt == 1:
            raise Retry(0.2)
        if ending == "raises":
            raise ValueError("As planned.")
        return run


def crash_after(owner, name):
    method = getattr(owner, name)

    @wraps(method)
    def plain(*args, **options):
        method(*args, **options)
        os._exit(EXIT_CODE)

    @wraps(method)
    async def awaited(*args, **options):
        await method(*args, **options)
        os._exit(EXIT_CODE)

    setattr(owner, name, awaited if inspect.iscoroutinefunction(method) else plain)


for capability in os.environ["OFFER"].split():
    agent.capability(capability, repeatable=not capability.startswith("unrepeatable"))(handler)
if step in STEPS:
    crash_after(*STEPS[step])
