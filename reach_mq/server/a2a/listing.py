"""`ListTasks`."""

from __future__ import annotations

from datetime import UTC

from a2a import types
from a2a.utils import task as paging
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE

from reach_mq.protocol.errors import ReachError
from reach_mq.server.a2a.viewing import View, timestamp_of
from reach_mq.server.a2a.visit import Visit, context_of
from reach_mq.store.records import Query, Record

# A2A wants a total, and an order by the last change, for which no store has an index.
NEWEST = 1000


async def list_tasks(visit: Visit, asked: types.ListTasksRequest) -> types.ListTasksResponse:
    size = asked.page_size if asked.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
    paging.validate_page_size(size)
    cursor = paging.decode_list_tasks_cursor(asked.page_token)
    if asked.page_token and not cursor:
        raise ReachError("invalid_params", "Send `pageToken` as the last page gave it, or leave it out.")
    records = sorted(await _matching(visit, asked), key=lambda each: _cursor(each).sort_key(), reverse=True)
    rest = [each for each in records if not cursor or _cursor(each).sort_key() < cursor.sort_key()]
    page = rest[:size]
    if asked.include_artifacts:  # the search has left out the results
        whole = await (await visit.fabric.store()).records([each.task_id for each in page])
        page = [whole.get(each.task_id, each) for each in page]
    return types.ListTasksResponse(
        tasks=[
            await (await View.of(visit, each)).task(with_artifact=asked.include_artifacts) for each in page
        ],
        next_page_token=paging.encode_list_tasks_cursor(_cursor(rest[size - 1])) if len(rest) > size else "",
        page_size=size,
        total_size=len(records),
    )


async def _matching(visit: Visit, asked: types.ListTasksRequest) -> list[Record]:
    since = asked.status_timestamp_after.ToDatetime(UTC)

    def fits(record: Record) -> bool:
        return (
            visit.exposure.shows(record)
            and asked.context_id in ("", context_of(record))
            and timestamp_of(record) >= since
        )

    query = Query(limit=NEWEST, sent_by=visit.visitor.space, only=fits)
    records = await (await visit.fabric.store()).find(query)
    return [
        each for each in records if not asked.status or (await View.of(visit, each)).state == asked.status
    ]


def _cursor(record: Record) -> paging.ListTasksCursor:
    return paging.ListTasksCursor(round(timestamp_of(record).timestamp() * 1e6) * 1000, record.task_id)
