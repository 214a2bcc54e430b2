"""Opens a copy of a recorded store, for a test."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from reach_mq import Client
from tests.release import dumps, pins
from tests.release.shop import CENTURY


def recorded_in(folder):
    return [*pins.recorded(f"{folder}/*.sql"), *pins.recorded(f"{folder}/*.jsonl")]


def expected(dump):
    return pins.read(dump.with_suffix(".expected.json"))


@asynccontextmanager
async def opened(dump, request):
    """A client on the copy, with what the release itself read there. `request` gives the test's fixtures."""
    request.getfixturevalue("monkeypatch").setenv("REACH_RESULT_TTL", str(CENTURY))
    where = _load(dump, request)
    async with Client(**where) as client:
        yield SimpleNamespace(where=where, client=client, fabric=client._backend.fabric, **expected(dump))


def _load(dump, request):
    """Gives the arguments for a client."""
    text, namespace = dump.read_text("utf-8"), request.getfixturevalue("namespace")
    where = {"url": f"memory://{namespace}", "namespace": "reach"}
    if dump.stem == "postgres":
        server = request.getfixturevalue("postgres")
        dumps.load_postgres(text, server, database := server.create_database())
        return where | {"store": server.url_of(database)}
    if dump.stem == "sqlite":
        dumps.load_sqlite(text, path := request.getfixturevalue("tmp_path") / "store.db")
        return where | {"store": f"sqlite:///{path}"}
    dumps.load_redis(text, url := request.getfixturevalue("redis_server").url, namespace)
    return where | {"store": url, "namespace": namespace}
