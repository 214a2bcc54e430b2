"""The store for several machines.

The rules run here, on what was read. One script then writes, provided that nothing read has changed.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis
import redis.asyncio
from redis.asyncio.retry import Retry as AsyncRetry
from redis.backoff import NoBackoff
from redis.retry import Retry

from reach_mq.protocol.codec import encode
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.protocol.messages import Status, Update
from reach_mq.store.base import Change, Section, Store
from reach_mq.store.records import Query, Record

# ARGV: the hash that each of KEYS must still have, then commands, each as its length and its words.
COMMIT = """
for i, key in ipairs(KEYS) do
  if redis.sha1hex(redis.call('GET', key) or '') ~= ARGV[i] then return 0 end
end
local i = #KEYS + 1
while i <= #ARGV do
  local last = i + tonumber(ARGV[i])
  redis.call(unpack(ARGV, i + 1, last))
  i = last + 1
end
return 1
"""


class _Ledger:
    """Serves reads from `seen`, and notes in `missed` what must be fetched before the rules run again."""

    def __init__(self, prefix: str, seen: dict[str, bytes | None], now: float, ttl: float) -> None:
        self.now, self.ttl = now, ttl
        self.missed: set[str] = set()
        self.commands: list[tuple[Any, ...]] = []
        self._prefix, self._seen = prefix, seen
        self._written: dict[str, bytes] = {}
        self._statuses: dict[str, Status] = {}

    def _get(self, key: str) -> bytes | None:
        key = self._prefix + key
        if key not in self._seen:
            self.missed.add(key)
        return self._written.get(key) or self._seen.get(key)

    def _set(self, key: str, value: bytes, expires_at: float | None = None) -> None:
        self._written[self._prefix + key] = value
        self.commands.append(
            ("SET", self._prefix + key, value, *(("PXAT", int(expires_at * 1000)) if expires_at else ()))
        )

    def record(self, task_id: str) -> Record | None:
        if not (data := self._get(f"task:{task_id}")):
            return None
        record = Record.decode(data)
        self._statuses[task_id] = record.status
        return record

    def save(self, record: Record) -> None:
        prefix, task_id = self._prefix, record.task_id
        self._set(f"task:{task_id}", record.encode(), record.expires_at)
        if (before := self._statuses.get(task_id)) and before != record.status:
            self.commands.append(("ZREM", f"{prefix}status:{before}", task_id))
        self._statuses[task_id] = record.status
        self.commands.append(("ZADD", f"{prefix}status:{record.status}", self.now, task_id))
        companions = [f"updates:{task_id}"] if record.updates else []
        if record.idempotency_key:
            companions.append(f"key:{record.key}")
            self.commands.append(("SADD", f"{prefix}key:{record.key}", task_id))
        if record.token and self.holder(record.capability, record.key) == task_id:
            companions.append(f"claim:{record.capability}:{record.key}")
        for key in companions:
            expiry = record.expires_at
            self.commands.append(
                ("PEXPIREAT", prefix + key, int(expiry * 1000)) if expiry else ("PERSIST", prefix + key)
            )

    def holder(self, capability: str, key: str) -> str | None:
        task_id = self._get(f"claim:{capability}:{key}")
        return task_id.decode() if task_id else None

    def hold(self, record: Record) -> None:
        self._set(f"claim:{record.capability}:{record.key}", record.task_id.encode())

    def alive(self, owner: str) -> bool:
        return self._get(f"lease:{owner}") is not None

    def next_turn(self, name: str) -> float:
        return float(self._get(f"turn:{name}") or 0)

    def set_next_turn(self, name: str, at: float) -> None:
        self._set(f"turn:{name}", repr(at).encode(), at + 60)


class RedisStore(Store):
    def __init__(self, url: str, namespace: str, ttl: float) -> None:
        super().__init__(url, namespace, ttl)
        self._prefix = f"{namespace}:"
        timeouts = {"socket_timeout": 5, "socket_connect_timeout": 2}
        try:
            # One retry replaces a connection that a restart has closed. All our writes may be repeated.
            pool = redis.asyncio.BlockingConnectionPool.from_url(
                url, retry=AsyncRetry(NoBackoff(), 1), **timeouts
            )
            self._redis: Any = redis.asyncio.Redis.from_pool(pool)
            self._blocking: Any = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 1), **timeouts)
        except ValueError:
            raise ConfigError("REACH_STORE_URL is not a URL such as redis://:password@host:6379/0.") from None
        self._script = self._redis.register_script(COMMIT)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            if isinstance(error, redis.AuthenticationError) and not self.id:
                raise ConfigError(
                    f"The store {self.url} refused the password. Check REACH_STORE_URL."
                ) from None
            raise Unavailable(f"The store {self.url.partition('?')[0]} is out of reach: {error}") from None

    async def close(self) -> None:
        await super().close()
        with suppress(Unavailable), self._reaching():
            await self._redis.aclose()
        self._blocking.close()

    def renew(self, owner: str, seconds: float) -> None:
        with self._reaching():
            self._blocking.set(f"{self._prefix}lease:{owner}", "1", px=max(1, int(seconds * 1000)))

    async def _commit(self, changes: Sequence[Change], *, durable: bool) -> list[Any]:
        with self._reaching():
            while True:
                ledger, seen, results = await self._rehearse(changes)
                if not ledger.commands:
                    return results
                hashes = [
                    hashlib.sha1(value or b"", usedforsecurity=False).hexdigest() for value in seen.values()
                ]
                words = [word for command in ledger.commands for word in (len(command), *command)]
                if await self._script(list(seen), hashes + words):
                    return results
                if len(changes) > 1:  # so that one contested key cannot hold up all the others
                    half = len(changes) // 2
                    first = await self._commit(changes[:half], durable=durable)
                    return first + await self._commit(changes[half:], durable=durable)
                await asyncio.sleep(random.uniform(0, 0.002))

    async def _rehearse(
        self, changes: Sequence[Change]
    ) -> tuple[_Ledger, dict[str, bytes | None], list[Any]]:
        """Run the rules until they have all that they read. The last fetch is one snapshot of it."""
        seen: dict[str, bytes | None] = {}
        now = 0.0
        while True:
            ledger = _Ledger(self._prefix, seen, now, self.ttl)
            results = self._apply(ledger, changes)
            if not ledger.missed:
                return ledger, seen, results
            keys = [*seen, *ledger.missed]
            (seconds, micros), values = (
                await self._redis.pipeline(transaction=False).time().mget(keys).execute()
            )
            seen, now = dict(zip(keys, values, strict=True)), seconds + micros / 1e6

    async def records(self, task_ids: Sequence[str]) -> dict[str, Record]:
        with self._reaching():
            found = await self._redis.mget([f"{self._prefix}task:{i}" for i in task_ids]) if task_ids else []
        return {record.task_id: record for record in map(Record.decode, filter(None, found))}

    async def find(self, query: Query) -> list[Record]:
        found: dict[str, Record] = {}
        with self._reaching():
            if query.key is not None:
                ids = await self._redis.smembers(f"{self._prefix}key:{query.key}")
                found = await self.records([query.key, *(task_id.decode() for task_id in ids)])
            else:
                for status in [query.status] if query.status else Status:
                    found |= await self._find_in(status, query)
        return sorted(filter(query.takes, map(Record.brief, found.values())), key=lambda r: -r.created_at)[
            : query.limit
        ]

    async def _find_in(self, status: Status, query: Query) -> dict[str, Record]:
        found: dict[str, Record] = {}
        start = 0
        while len(found) < query.limit:
            ids = await self._redis.zrevrange(f"{self._prefix}status:{status}", start, start + 49)
            if not ids:
                break
            page = await self.records([task_id.decode() for task_id in ids])
            found |= {task_id: record.brief() for task_id, record in page.items() if query.takes(record)}
            start += 50
        return found

    async def add_updates(self, task_id: str, updates: Sequence[Update]) -> None:
        with self._reaching():
            key, pipeline = f"{self._prefix}updates:{task_id}", self._redis.pipeline()
            for update in updates:
                pipeline.hsetnx(key, update.seq, encode(update))
            await pipeline.execute()

    async def updates(self, task_id: str, after: int = 0, limit: int = 1000) -> list[Update]:
        wanted = list(range(after + 1, min(after + limit, await self.last_seq(task_id)) + 1))
        with self._reaching():
            found = await self._redis.hmget(f"{self._prefix}updates:{task_id}", wanted) if wanted else []
        return [Update.model_validate_json(data) for data in found if data]

    async def last_seq(self, task_id: str) -> int:
        with self._reaching():
            # They count from 1, without gaps.
            return int(await self._redis.hlen(f"{self._prefix}updates:{task_id}"))

    async def entries(self, section: Section) -> dict[str, Any]:
        with self._reaching():
            found = await self._redis.hgetall(self._prefix + section)
        return {name.decode(): json.loads(value) for name, value in found.items()}

    async def put(self, section: Section, name: str, value: Any) -> None:
        with self._reaching():
            if value is None:
                await self._redis.hdel(self._prefix + section, name)
            else:
                await self._redis.hset(self._prefix + section, name, json.dumps(value))

    async def put_new(self, section: Section, name: str, value: Any) -> Any:
        key = self._prefix + section
        with self._reaching():
            _, stands = (
                await self._redis.pipeline().hsetnx(key, name, json.dumps(value)).hget(key, name).execute()
            )
        return json.loads(stands)

    async def prune(self) -> None:
        # Redis expires the records. Their index entries are ours to remove.
        horizon = await self.now() - self.ttl
        with self._reaching():
            for status in Status:
                if status.ended:
                    await self._redis.zremrangebyscore(f"{self._prefix}status:{status}", "-inf", horizon)

    async def now(self) -> float:
        with self._reaching():
            seconds, micros = await self._redis.time()
        return float(seconds + micros / 1e6)

    async def check(self) -> None:
        await self.take_turns(f"check:{os.urandom(4).hex()}", 1)

    async def risks(self) -> list[tuple[str, str]]:
        with self._reaching():
            info = await self._redis.info()
            fsync = None
            with suppress(redis.ResponseError):  # hosted services often forbid CONFIG
                fsync = (await self._redis.config_get("appendfsync")).get("appendfsync")
        risks = []
        if not info.get("aof_enabled"):
            risks.append(
                ("Redis has no append-only file, so a restart forgets what ran.", "Set `appendonly yes`.")
            )
        elif fsync not in (None, "always"):
            risks.append(("A power cut would lose Redis's last writes.", "Set `appendfsync always`."))
        if info.get("maxmemory_policy", "noeviction") != "noeviction":
            risks.append(("Redis may evict records when it is full.", "Set `maxmemory-policy noeviction`."))
        return risks
