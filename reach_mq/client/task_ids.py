"""An id may come again only for the same task. Another would get that one's result."""

from __future__ import annotations

from reach_mq.protocol.messages import Request, TaskError, rejection
from reach_mq.protocol.spaces import whose
from reach_mq.store.base import Store
from reach_mq.store.records import Record


async def is_another_task(store: Store, record: Record, request: Request, params_digest: str) -> bool:
    if record.submitted not in (None, params_digest) or whose(record) != whose(request):
        return True
    names = await store.entries("names") if record.capability != request.capability else {}
    return len({names.get(name, name) for name in (record.capability, request.capability)}) > 1


def id_is_used(request: Request) -> TaskError:
    message = "This `task_id` was used for another capability, tenant or other params. Use a new one."
    return rejection(request, "idempotency_conflict", message)
