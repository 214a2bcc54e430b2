"""All that a store holds, as the product reads it."""

from typing import get_args

from pydantic_core import to_jsonable_python

from reach_mq.store.base import Section
from reach_mq.store.records import Query


async def contents(store):
    ids = sorted(record.task_id for record in await store.find(Query(limit=1000)))
    found = {
        "records": await store.records(ids),
        "updates": {task_id: updates for task_id in ids if (updates := await store.updates(task_id))},
        "entries": {section: await store.entries(section) for section in get_args(Section)},
    }
    return to_jsonable_python(found)
