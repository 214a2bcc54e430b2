"""All that a store holds, as the product reads it."""

import json
from typing import get_args

from pydantic_core import to_jsonable_python

from reach_mq.admin import schedules
from reach_mq.store.base import Section
from reach_mq.store.parts import Envelope
from reach_mq.store.records import Part, Query


async def contents(store):
    ids = sorted(record.task_id for record in await store.find(Query(limit=1000)))
    found = {
        "records": await store.records(ids),
        "updates": {task_id: updates for task_id in ids if (updates := await store.updates(task_id))},
        "entries": {section: await store.entries(section) for section in get_args(Section)},
    }
    return to_jsonable_python(found)


async def parked_contents(fabric):
    """The same, with parked tasks' requests, journals and schedules."""
    store = await fabric.store()
    found = await contents(store)
    requests = {task_id: await store.envelope(task_id) for task_id in found["records"]}
    found["requests"] = {
        task_id: to_jsonable_python(Envelope.model_validate_json(data))
        for task_id, data in requests.items()
        if data
    }
    found["journals"] = {
        f"{task_id} {part}": {name: json.loads(entry) for name, entry in entries.items()}
        for task_id in found["records"]
        for part in get_args(Part)
        if (entries := await store.journal(task_id, part))
    }
    found["schedules"] = to_jsonable_python(await schedules.listed(fabric))
    return found
