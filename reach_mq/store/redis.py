"""A store for several machines, on Redis."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import redis
import redis.asyncio
from pydantic_core import to_json
from redis.asyncio.retry import Retry as AsyncRetry
from redis.backoff import NoBackoff
from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    ClusterDownError,
    MasterDownError,
    NoPermissionError,
    OutOfMemoryError,
    ReadOnlyError,
)
from redis.retry import Retry

from reach_mq.background import Batcher
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable
from reach_mq.protocol.messages import MAX_DELAY, Status, Update
from reach_mq.store.base import Change, Section
from reach_mq.store.optimistic import Cell, OptimisticStore, Snapshot
from reach_mq.store.records import Part, Query, Record, UnreadableRecord
from reach_mq.store.redis_ledger import IN_USE, PILING_UP, RedisLedger, index_key, journal_key
from reach_mq.store.redis_scripts import COMMIT, SEARCH, SNAPSHOT, UNLIST
from reach_mq.store.redis_sockets import Connection, TlsConnection

T = TypeVar("T")

# Within a script or a transaction, Redis has other words for it.
MISSING_RIGHT = ("NOPERM", "ACL failure", "user executing the script", "EXEC without MULTI")


class _Replica(Unavailable):
    """This connection leads to a replica, which has written nothing."""


class RedisStore(OptimisticStore[RedisLedger]):
    def __init__(self, url: str, namespace: str, ttl: float) -> None:
        super().__init__(url, namespace, ttl)
        self._prefix = f"{namespace}:"
        timeouts = {"socket_timeout": 5, "socket_connect_timeout": 2}
        try:
            # One retry replaces a connection that a restart has closed. All our writes may be repeated.
            pool = redis.asyncio.BlockingConnectionPool.from_url(
                url, retry=AsyncRetry(NoBackoff(), 1), **timeouts
            )
            pool.connection_class = TlsConnection if url.startswith("rediss:") else Connection
            self._redis: Any = redis.asyncio.Redis.from_pool(pool)
            self._blocking: Any = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 1), **timeouts)
        except ValueError:
            raise ConfigError("REACH_STORE_URL is not a URL such as redis://:password@host:6379/0.") from None
        self._script = self._redis.register_script(COMMIT)
        self._snapshot = self._redis.register_script(SNAPSHOT)
        self._search = self._redis.register_script(SEARCH)
        self._unlist = self._redis.register_script(UNLIST)
        self._lookups = Batcher(self._stored, most=100)  # each who waits for a task asks for its record
        self._demoted = False
        self._listed_since: float | None = None

    @asynccontextmanager
    async def _reaching(self, *, trying_out: bool = False) -> AsyncIterator[None]:
        try:
            if self._demoted:
                self._demoted = False
                await self._redis.connection_pool.disconnect(inuse_connections=False)
            yield
        except (redis.RedisError, OSError) as error:
            raise self._explain(error, trying_out or not self.id) from None

    async def _write(self, work: Callable[[], Awaitable[T]]) -> T:
        """The first write after a failover is what shows it, so that write is made again on a new connection."""
        for _ in range(2):  # another write may just have put an old connection back in the pool
            with suppress(_Replica):
                async with self._reaching():
                    return await work()
        async with self._reaching():
            return await work()

    def _explain(self, error: Exception, trying_out: bool) -> ReachError:
        """A wrong set-up is refused at the start. Later it is waited out, since an operator may be at work."""
        store, text = f"The store {self.url.partition('?')[0]}", str(error)
        if trying_out and (mistake := _mistake(error)):
            return ConfigError(f"{store} {mistake}")
        # Before 7.1, redis-py loses the text of an error in a pipeline. A script's error has only its text.
        if "read only replica" in text or isinstance(error, MasterDownError | ReadOnlyError):
            # After a failover the address leads to the new primary, but open connections stay where they are.
            self._demoted = True
            return _Replica(f"{store} is a read-only replica. REACH_STORE_URL must lead to the primary.")
        if "maxmemory" in text or isinstance(error, OutOfMemoryError):
            return Unavailable(f"{store} is full. Raise its `maxmemory`, or lower REACH_RESULT_TTL.")
        if "WRONGTYPE" in text:
            return UnreadableRecord("one of its keys in Redis has another type")
        return Unavailable(f"{store} is out of reach: {text}")

    async def open(self) -> None:
        async with self._reaching():
            await self._redis.mget([f"{self._prefix}a", f"{self._prefix}b"])  # a cluster refuses this
            await self._redis.time()  # a missing right is a mistake here, and an outage later
        await super().open()
        if self.is_upgraded:
            await self._listed_by_capability_since()

    async def close(self) -> None:
        await super().close()
        with suppress(redis.RedisError, OSError):
            await self._redis.aclose()
        self._blocking.close()

    def renew(self, owner: str, seconds: float) -> None:
        try:
            self._blocking.set(f"{self._prefix}lease:{owner}", "1", px=max(1, int(seconds * 1000)))
        except (redis.RedisError, OSError) as error:
            self._blocking.connection_pool.disconnect(inuse_connections=False)
            raise self._explain(error, trying_out=False) from None

    async def _commit(self, changes: Sequence[Change], *, durable: bool) -> list[Any]:
        return await self._write(partial(super()._commit, changes, durable=durable))

    def _ledger(self, snapshot: Snapshot) -> RedisLedger:
        return RedisLedger(self._prefix, snapshot, self.ttl)

    async def _write_unless_changed(self, ledger: RedisLedger) -> bool:
        seen = ledger.snapshot.values
        reads = [(self._prefix + key, name, _sha1(value)) for (key, name), value in seen.items()]
        return bool(await self._script([], _commit_arguments(reads, ledger.commands)))

    async def _fetch(self, cells: list[Cell], lines: dict[str, int]) -> Snapshot:
        # It is one command, since the library spends more time on each than Redis does on all.
        prefix = self._prefix
        asked = [
            *((prefix + key, name) for key, name in cells),
            *((f"{prefix}line:{k}", n) for k, n in lines.items()),
        ]
        (seconds, micros), *values = await self._snapshot([], [to_json(asked), f"{prefix}task:"])
        snapshot = Snapshot(int(seconds) + int(micros) / 1e6, dict(zip(cells, values, strict=False)))
        for (line, count), (ranked, first_record) in zip(lines.items(), values[len(cells) :], strict=True):
            members = [member.decode() for member in ranked[::2]]
            snapshot.lines[line] = count, dict(zip(members, map(float, ranked[1::2]), strict=True))
            if members:
                snapshot.values[f"task:{members[0]}", None] = first_record
        return snapshot

    async def _read(self, task_ids: Sequence[str]) -> list[bytes | None]:
        return [await self._lookups.ask(task_ids[0])] if len(task_ids) == 1 else await self._stored(task_ids)

    async def _stored(self, task_ids: Sequence[str]) -> list[bytes | None]:
        async with self._reaching():
            return await self._redis.mget([f"{self._prefix}task:{i}" for i in task_ids]) if task_ids else []

    async def find(self, query: Query) -> list[Record]:
        found: dict[str, Record] = {}
        async with self._reaching():
            if query.key is not None:
                found = await self.records(await self._ids_with_key(query.key, query.capability))
            else:
                for index in await self._indexes_for(query):
                    found |= await self._find_in(index, query)
                if not query.status or query.status.ended:
                    found |= await self._find_in("lasting", query)
        return sorted(filter(query.takes, map(Record.brief, found.values())), key=lambda r: -r.created_at)[
            : query.limit
        ]

    async def _ids_with_key(self, key: str, capability: str | None) -> list[str]:
        ids = await self._redis.smembers(f"{self._prefix}key:{key}")
        # That set expires with its latest task, which the key's holder may outlast.
        if capabilities := {capability} if capability else set((await self.entries("names")).values()):
            ids.update(await self._redis.mget([f"{self._prefix}claim:{name}:{key}" for name in capabilities]))
        return [key, *(task_id.decode() for task_id in ids if task_id)]

    async def _indexes_for(self, query: Query) -> list[str]:
        """0.1.0 lists nothing by capability. So that index is used only once all that it may have listed is gone."""
        indexes = {status: index_key(status) for status in ([query.status] if query.status else Status)}
        if query.capability is not None and await self.upgraded():
            since = await self._listed_by_capability_since()
            for status in indexes.keys() & PILING_UP:
                if not await self._redis.zrangebyscore(self._prefix + indexes[status], "-inf", since, 0, 1):
                    indexes[status] = index_key(status, query.capability)
        return list(indexes.values())

    async def _listed_by_capability_since(self) -> float:
        """It is kept, so that a listing writes nothing and works on a Redis that is full."""
        if self._listed_since is None:
            self._listed_since = float(await self.put_new("meta", "listed_by_capability", await self.now()))
        return self._listed_since

    async def _find_in(self, index: str, query: Query) -> dict[str, Record]:
        found: dict[str, Record] = {}
        texts = [
            *query.texts,
            *([to_json({"capability": query.capability})[1:-1]] if query.capability else []),
        ]
        rank = 0
        while len(found) < query.limit:
            looked_at, *ids = await self._search(
                [self._prefix + index], [rank, f"{self._prefix}task:", *texts]
            )
            if not looked_at:
                break
            page = await self.records([task_id.decode() for task_id in ids])
            found |= {task_id: record.brief() for task_id, record in page.items() if query.takes(record)}
            rank += looked_at
        return found

    async def updates(self, task_id: str, after: int = 0, limit: int = 1000) -> list[Update]:
        wanted = list(range(after + 1, min(after + limit, await self.last_seq(task_id)) + 1))
        async with self._reaching():
            found = await self._redis.hmget(f"{self._prefix}updates:{task_id}", wanted) if wanted else []
        return [Update.model_validate_json(data) for data in found if data]

    async def last_seq(self, task_id: str) -> int:
        async with self._reaching():
            # They count from 1, without gaps.
            return int(await self._redis.hlen(f"{self._prefix}updates:{task_id}"))

    async def journal(self, task_id: str, part: Part) -> dict[str, bytes]:
        async with self._reaching():
            found = await self._redis.hgetall(self._prefix + journal_key(task_id, part))
        return {name.decode(): data for name, data in found.items()}

    async def envelopes(self, task_ids: Sequence[str]) -> list[bytes | None]:
        async with self._reaching():
            return list(await self._redis.hmget(f"{self._prefix}envelopes", task_ids))

    async def parked_for(self, capability: str, why: str) -> int:
        async with self._reaching():
            return int(await self._redis.hlen(f"{self._prefix}parked:{why}:{capability}"))

    async def rows(self, *tables: str) -> list[dict[str, bytes]]:
        pipeline = self._redis.pipeline(transaction=False)
        for table in tables:
            pipeline.hgetall(f"{self._prefix}rows:{table}")
        async with self._reaching():
            return [{name.decode(): data for name, data in rows.items()} for rows in await pipeline.execute()]

    async def line(self, line: str, limit: int) -> list[tuple[str, float]]:
        async with self._reaching():
            key = f"{self._prefix}line:{line}"
            found = await self._redis.zrangebyscore(key, "-inf", "+inf", 0, limit, withscores=True)
        return [(member.decode(), rank) for member, rank in found]

    async def marks(self, limit: int) -> list[tuple[str, float]]:
        async with self._reaching():
            found = await self._redis.zrangebyscore(
                f"{self._prefix}marks", "-inf", "+inf", 0, limit, withscores=True
            )
        now = await self.now() if found else 0
        return [(task_id.decode(), at - now) for task_id, at in found]

    async def entries(self, section: Section) -> dict[str, Any]:
        async with self._reaching():
            found = await self._redis.hgetall(self._prefix + section)
        return {name.decode(): json.loads(value) for name, value in found.items()}

    async def put(self, section: Section, name: str, value: Any) -> None:
        key = self._prefix + section
        if value is None:
            await self._write(lambda: self._redis.hdel(key, name))
        else:
            await self._write(lambda: self._redis.hset(key, name, json.dumps(value)))

    async def put_new(self, section: Section, name: str, value: Any) -> Any:
        key = self._prefix + section
        _, stands = await self._write(
            lambda: self._redis.pipeline().hsetnx(key, name, json.dumps(value)).hget(key, name).execute()
        )
        return json.loads(stands)

    async def _reminders_due(self, limit: int) -> list[str]:
        now = await self.now()
        async with self._reaching():
            due = await self._redis.zrangebyscore(f"{self._prefix}reminders", "-inf", now, 0, limit)
        return [task_id.decode() for task_id in due]

    async def _remove_expired(self) -> None:
        # Redis expires the records. Their index entries are ours to remove.
        now, prefix = await self.now(), self._prefix
        async with self._reaching():
            in_use = [key.decode() for key in await self._redis.zrevrange(prefix + IN_USE, 0, -1)]
            for status in PILING_UP:
                of_all = prefix + index_key(status)
                indexes = [of_all, *(key for key in in_use if key.startswith(f"{of_all}:"))]
                keys = [f"{prefix}lasting", prefix + IN_USE, *indexes]
                # A queued task may be delayed as long as can be, and then never taken.
                lifetime = self.ttl if status.ended else MAX_DELAY + max(self.ttl, MAX_DELAY)
                while await self._unlist(keys, [now - lifetime, f"{prefix}task:"]):
                    await asyncio.sleep(0.002)  # tasks get Redis in between

    async def now(self) -> float:
        async with self._reaching():
            seconds, micros = await self._redis.time()
        return float(seconds + micros / 1e6)

    async def check(self) -> None:
        """Uses each command that tasks need, on keys that are gone within seconds."""
        key = f"{self._prefix}check:{os.urandom(4).hex()}"
        async with self._reaching(trying_out=True):
            soon = str((int((await self._redis.time())[0]) + 2) * 1000)
            members, ranks, fields = f"{key}:set", f"{key}:zset", f"{key}:hash"
            commands = [
                ("SET", key, "", "PXAT", soon),
                ("PTTL", key),
                ("PERSIST", members),
                ("SADD", members, 1),
                ("PEXPIREAT", members, soon),
                ("SMEMBERS", members),
                ("ZADD", ranks, 1, 1),
                ("PEXPIREAT", ranks, soon),
                ("ZRANGEBYSCORE", ranks, 0, 1),
                ("ZREVRANGE", ranks, 0, 1),
                ("ZREM", ranks, 1),
                ("HSET", fields, 1, 1),
                ("PEXPIREAT", fields, soon),
                ("HMGET", fields, 1),
                ("HLEN", fields),
                ("HGETALL", fields),
                ("HDEL", fields, 1),
            ]
            await self._script([], _commit_arguments([(key, None, _sha1(None))], commands))

    async def risks(self) -> list[tuple[str, str]]:
        fsync = None
        async with self._reaching():
            try:
                info = await self._redis.info()
            except redis.ResponseError:
                problem = "Redis forbids `INFO`, so whether it keeps its records cannot be checked."
                return [(problem, "Allow `INFO`, or check `appendonly` and `maxmemory-policy` yourself.")]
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


def _mistake(error: Exception) -> str | None:
    """What is wrong with how the store is set up, and the fix, if the error shows that."""
    text = str(error)
    if isinstance(error, redis.AuthenticationError):
        return "refused the password. Check REACH_STORE_URL."
    if isinstance(error, AskError | ClusterCrossSlotError | ClusterDownError) or "in cluster mode" in text:
        return "is in cluster mode, which cannot change a task's keys together. Use a Redis without it."
    if isinstance(error, NoPermissionError) or any(sign in text for sign in MISSING_RIGHT):
        return f"forbids what tasks need: {text:.200}. Grant the rights that docs/how-to/production.md lists."
    if "syntax error" in text:
        return "is too old. Use Redis 6.2 or later."
    return None


def _sha1(value: bytes | None) -> str:
    return hashlib.sha1(value or b"", usedforsecurity=False).hexdigest()


def _commit_arguments(reads: Sequence[tuple[Any, ...]], commands: Sequence[tuple[Any, ...]]) -> list[bytes]:
    words = [[None if type(word) is bytes else word for word in command] for command in commands]
    data = (word for command in commands for word in command if type(word) is bytes)
    return [to_json(reads), to_json(words), *data]
