"""Between a store and readable text. Nothing here knows the product's tables or keys."""

import json
import re
import sqlite3
import subprocess
from contextlib import closing

import redis


def dump_sqlite(path):
    def as_text(blob):
        return "CAST('{}' AS BLOB)".format(bytes.fromhex(blob[1]).decode().replace("'", "''"))

    with closing(sqlite3.connect(path)) as connection:
        return "".join(re.sub(r"\bX'([0-9A-F]*)'", as_text, line) + "\n" for line in connection.iterdump())


def load_sqlite(text, path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(text)


def dump_redis(url):
    """One line of JSON for each key."""
    with redis.Redis.from_url(url, decode_responses=True) as server:
        readers = {
            "string": server.get,
            "hash": server.hgetall,
            "set": lambda key: sorted(server.smembers(key)),
            "zset": lambda key: dict(server.zrange(key, 0, -1, withscores=True)),
        }
        lines = []
        for key in sorted(server.keys()):
            kind, expiry = server.type(key), server.pexpiretime(key)
            entry = {"key": key, "type": kind, "expires_at_ms": expiry if expiry > 0 else None}
            lines.append(json.dumps(entry | {"value": readers[kind](key)}, ensure_ascii=False) + "\n")
        return "".join(lines)


def load_redis(text, url, namespace):
    """Under another namespace, since tests share the server."""
    with redis.Redis.from_url(url) as server:
        writers = {
            "string": server.set,
            "hash": lambda key, value: server.hset(key, mapping=value),
            "set": lambda key, value: server.sadd(key, *value),
            "zset": server.zadd,
        }
        for entry in map(json.loads, text.splitlines()):
            key = entry["key"].replace("reach", namespace, 1)
            writers[entry["type"]](key, entry["value"])
            if entry["expires_at_ms"]:
                server.pexpireat(key, entry["expires_at_ms"])


def dump_postgres(server):
    options = ["--no-owner", "--restrict-key=recorded", "--dbname", server.url]
    # Bytes that are text then stay readable.
    text = _postgres(server, "pg_dump", *options, env={"PGOPTIONS": "-c bytea_output=escape"})
    return "".join(line for line in text.splitlines(keepends=True) if not line.startswith("-- Dumped"))


def load_postgres(text, server, database):
    _postgres(
        server, "psql", "--set=ON_ERROR_STOP=1", "--dbname", server.url_of(database), input=text, env={}
    )


def _postgres(server, tool, *arguments, **options):
    command = [server.prefix / "bin" / tool, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8", **options).stdout
