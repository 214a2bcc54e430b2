"""Tasks that a caller has put into a transaction of its own, on the PostgreSQL that is also the store.

Each is one row, which others see only once that has committed. A rule then makes a parked task of it.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from reach_mq.protocol.messages import Status
from reach_mq.protocol.names import digest
from reach_mq.protocol.spaces import whose
from reach_mq.store import endings, family, parking
from reach_mq.store.parts import Envelope
from reach_mq.store.records import Ledger

# In both, `{}` stands for the one value, which each library writes in its own way.
# It cannot fail, whatever the database and the rights are, so it never aborts the caller's transaction.
LOOK = """
SELECT concat(current_database(), ' ', date_part('epoch', pg_postmaster_start_time())::bigint, ' ', max(c.oid::text)),
    bool_or(has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'INSERT')),
    current_setting('transaction_read_only') = 'on', quote_ident(current_user)
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE c.relname = 'outbox' AND n.nspname = CAST({} AS text)
"""
INSERT = "INSERT INTO {schema}.outbox (envelope) VALUES ({}) RETURNING CAST(pg_current_xact_id() AS text)"
PAGE_ROWS, PAGE_BYTES = 64, 4 * 2**20
_PAGE = f"""
SELECT number, envelope FROM (
    SELECT *, sum(octet_length(envelope)) OVER (ORDER BY number) - octet_length(envelope) AS before
    FROM (SELECT * FROM {{schema}}.outbox WHERE number <> ALL(%s::bigint[]) ORDER BY number LIMIT {PAGE_ROWS}) AS first
) AS measured WHERE before < {PAGE_BYTES} ORDER BY number
"""


class Staged(Envelope):
    keep_params: bool = False
    renew_in: float | None = None


@dataclass(frozen=True)
class Insertion:
    """All that the caller's side needs. It may be in another thread or process."""

    task_id: str
    schema: str
    database: str  # as `LOOK` names it
    insert: str
    envelope: bytes


class Outbox:
    def __init__(
        self, schema: str, quoted: str, run: Callable[..., Awaitable[list[tuple[Any, ...]]]]
    ) -> None:
        self._schema, self._insert, self._run = schema, INSERT.replace("{schema}", quoted), run

    async def insertion(self, task_id: str, envelope: bytes) -> Insertion:
        ((database, *_),) = await self._run(LOOK.replace("{}", "%s"), self._schema)
        return Insertion(task_id, self._schema, database, self._insert, envelope)

    async def committed(self, besides: Collection[int]) -> list[tuple[Any, ...]]:
        """The number and the envelope of the first, in the order in which they were submitted."""
        return await self._run(_PAGE, list(besides))

    async def remove(self, numbers: Collection[int]) -> None:
        rows = "SELECT number FROM {schema}.outbox WHERE number = ANY(%s::bigint[]) FOR UPDATE SKIP LOCKED"
        await self._run(f"DELETE FROM {{schema}}.outbox WHERE number IN ({rows})", list(numbers))

    async def ended(self, transactions: Sequence[str]) -> list[str]:
        """Those of them that have committed or rolled back, as far as any later statement can see."""
        sql = "SELECT id FROM unnest(%s::text[]) AS id WHERE pg_visible_in_snapshot(id::xid8, pg_current_snapshot())"
        return [each for (each,) in await self._run(sql, list(transactions))]


def is_full_page(rows: Sequence[tuple[Any, ...]]) -> bool:
    return len(rows) == PAGE_ROWS or sum(len(envelope) for _, envelope in rows) >= PAGE_BYTES


def admit(ledger: Ledger, staged: Staged, can_send: bool) -> Literal["new", "known", "conflict"]:
    """A rule. A process that cannot send the task leaves it to the workers."""
    request = staged.request
    envelope = Envelope(request=request, reply_to=staged.reply_to, pool=staged.pool)
    if not (record := ledger.record(request.task_id)):
        record = family.create(ledger, envelope, "task", takes_it=can_send)
        record.params = request.params if staged.keep_params else None
        record.renew_at = None if staged.renew_in is None else ledger.now + staged.renew_in
        endings.save(ledger, record)
        return "new"
    if (
        record.capability != request.capability
        or record.submitted not in (None, digest(request.params))
        or whose(record) != whose(request)
    ):
        return "conflict"
    # As with any submit, the same id again replaces a message that was lost.
    is_later = request.created_at and request.created_at.timestamp() > record.created_at
    if is_later and record.status is Status.QUEUED and not record.has_envelope:
        parking.park(ledger, record, envelope, "task", record.not_before or parking.WOKEN)
        endings.save(ledger, record)
    return "known"
