"""The rights in docs/how-to/production.md are enough, and a store that cannot serve tasks is not called well."""

import asyncio
import re
import shlex
from contextlib import contextmanager

import pytest

from reach_mq import Agent, Client, Context, Retry, Status, Worker
from reach_mq.admin import controls, dead, overview, settling
from reach_mq.admin.doctor import examine
from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.store.records import Query
from tests.integration.rights import connection_to, errors
from tests.support import Redis, eventually, free_port, program
from tests.support.durable_shop import durable_shop, suspend_soon, suspended
from tests.support.fleet import echo_agent
from tests.support.gateway import gateway
from tests.support.processes import ROOT

LARGE = "x" * 2 * 2**20


def documented(command):
    """The arguments of a command in the docs."""
    page = (ROOT / "docs/how-to/production.md").read_text().replace("\\\n", "")
    return shlex.split(re.search(f"^{command} (.*)", page, re.MULTILINE)[1])


@contextmanager
def redis_user(server, where, without=None):
    """Gives `where` with the documented Redis user."""
    name = where["namespace"]
    _, *rules = documented("redis-cli ACL SETUSER")
    server.command("ACL", "SETUSER", name, *(r.replace("reach", name) for r in rules if r != without))
    yield where | {"store": server.url.replace("//", f"//{name}:secret@")}
    server.command("ACL", "DELUSER", name)


@pytest.fixture(params=["newest", "6.2"])
def any_redis(request, redis_server, tmp_path):
    if request.param == "newest":
        yield redis_server
        return
    oldest = Redis(tmp_path / "redis")
    oldest.prefix = program("redis-server", request.param)
    with oldest:
        assert oldest.command("INFO")["redis_version"].startswith(request.param)
        yield oldest


def busy_agent():
    agent = Agent("busy", calls=["large"])

    @agent.capability("large", repeatable=False, rate="100/s")
    async def large() -> str:
        return LARGE

    @agent.capability("retried")
    async def retried(ctx: Context) -> int:
        if ctx.attempt == 1:
            raise Retry(after=0.2)
        await ctx.emit("chunk")
        return len((await ctx.call("large")).result)

    @agent.capability("broken", retries=0)
    async def broken() -> None:
        raise RuntimeError("broken")

    return agent


async def test_everything_works_with_the_documented_rights(restricted, any_redis):
    _, configure, write, read = documented("rabbitmqctl set_permissions")
    with redis_user(any_redis, restricted(configure=configure, write=write, read=read)) as where:
        async with Worker(busy_agent(), **where), Client(**where) as client, connection_to(where) as fabric:
            findings = await examine(fabric)
            [warning] = [finding for finding in findings if finding.level != "ok"]
            assert warning.level == "warning" and "INFO" in warning.message

            task = await client.submit("retried", idempotency_key="once", updates=True, topic="done")
            reply = await task.result(60)
            assert (reply.result, reply.attempts) == (len(LARGE), 2)
            assert [update async for update in client.task(task.id).updates()]
            assert (await client.call("large", agent="busy")).result == LARGE
            assert await (await client.submit("large", delay=600)).cancel() is Status.CANCELLED

            failed = await client.call("broken")
            await eventually(lambda: dead.letters(fabric))
            [replay] = await dead.replay(fabric, [failed.task_id])
            assert (await client.task(replay.new_task_id).result(60)).status is Status.FAILED

            for paused in (True, False):
                await controls.set_paused(fabric, "broken", paused)
            assert len(await overview.tasks(fabric, Query(key="once"))) == 1
            assert len(await overview.tasks(fabric, Query(status=Status.FAILED))) == 2
            await (await fabric.store()).prune()
            async with gateway(where) as served:
                for path in ("/healthz", f"/v1/traces/{task.id}"):
                    assert (await served.http.get(path)).status_code == 200
                await eventually(lambda: served.app.state.history.follower.current)

        # The client's greeting and the doctor's `INFO` may fail.
        assert refused_commands(any_redis, where) <= {"info", "client"}


def refused_commands(server, where):
    """Some refusals would only be logged, or waited out."""
    refusals = server.command("ACL", "LOG", 128)
    refusals = [e if isinstance(e, dict) else dict(zip(e[::2], e[1::2], strict=True)) for e in refusals]
    return {
        entry["object"].partition("|")[0] for entry in refusals if entry["username"] == where["namespace"]
    }


@pytest.mark.in_memory
async def test_durable_handlers_work_with_the_documented_redis_rights(where, any_redis, monkeypatch):
    suspend_soon(monkeypatch)
    shop = durable_shop()
    with redis_user(any_redis, where) as where:
        async with Worker(shop.agent, **where), Client(**where) as client, connection_to(where) as fabric:
            parent = await suspended(await client.submit("parent", {"child": "talk"}, idempotency_key="k"))
            behind = await client.submit("parent", {"child": "talk"}, idempotency_key="k")
            [wait] = await eventually(behind.waits)
            assert any(queue.parked for queue in await overview.queues(fabric))
            await client.task(wait.task_id).signal(wait.name, "bye")
            assert (await parent.result(60)).ok and (await behind.result(60)).replayed

            undone = await suspended(await client.submit("refund"))
            assert (await overview.task(fabric, undone.id)).undos
            await undone.cancel()
            await eventually(lambda: "release" in shop.did)

            unknown = await client.call("pay")
            settled = await settling.settle(fabric, unknown.task_id, happened=True, result="paid")
            assert (await client.task(settled.new_task_id).result(60)).result == "paid"
            await (await fabric.store()).prune()
        assert refused_commands(any_redis, where) <= {"client"}


async def refused_by_doctor_and_worker(where, words):
    [finding] = await errors(where)
    assert finding.check == "store" and words in f"{finding.message} {finding.fix}"
    with pytest.raises(ConfigError, match=words):
        async with Worker(echo_agent(), **where):
            pass


@pytest.mark.in_memory
async def test_each_documented_redis_right_is_needed_and_tried_at_the_start(where, any_redis):
    for right in (rule for rule in documented("redis-cli ACL SETUSER") if rule.startswith("+")):
        any_redis.command("SCRIPT", "FLUSH")
        with redis_user(any_redis, where, without=right) as lacking:
            fabric = connection_to(lacking)
            try:
                with pytest.raises(ConfigError):
                    await (await fabric.store()).check()
                    pytest.fail(f"{right} was not missed")
            finally:
                await fabric.close()


@pytest.mark.in_memory
async def test_a_missing_redis_right(where, redis_server):
    with redis_user(redis_server, where, without="+zadd") as lacking:
        await refused_by_doctor_and_worker(lacking, "Grant the rights")


@pytest.mark.parametrize("has_slots", [False, True])
@pytest.mark.in_memory
async def test_redis_in_cluster_mode(where, tmp_path, has_slots):
    with Redis(
        tmp_path / "redis", ["--cluster-enabled", "yes", "--cluster-port", str(free_port())]
    ) as server:
        if has_slots:
            server.command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
            await eventually(lambda: "cluster_state:ok" in server.command("CLUSTER", "INFO"))
        await refused_by_doctor_and_worker(where | {"store": server.url}, "cluster mode")


async def test_a_full_redis_fails_every_check_until_it_has_room(where, tmp_path, reach):
    with Redis(tmp_path / "redis") as server:
        where = where | {"store": server.url}
        async with Worker(echo_agent(), **where) as worker, gateway(where) as served:

            async def health():
                return (await served.http.get("/healthz")).status_code

            assert worker.ready and await health() == 200
            server.command("CONFIG", "SET", "maxmemory", 1)
            assert await health() == 503
            await eventually(lambda: not worker.ready)
            doctor = await asyncio.to_thread(reach.run, "doctor", env={"REACH_STORE_URL": server.url})
            assert doctor.returncode == 1 and "is full" in doctor.stdout and "maxmemory" in doctor.stdout
            with pytest.raises(Unavailable, match="is full"):
                await Worker(echo_agent(), **where).__aenter__()

            server.command("CONFIG", "SET", "maxmemory", 0)
            assert await health() == 200
            await eventually(lambda: worker.ready)


@pytest.mark.in_memory
async def test_a_full_sqlite_file(where):
    async with gateway(where) as served:
        fabric = served.app.state.fabric
        database = (await fabric.store())._database
        with database.lock:
            # It has no free pages then, and cannot grow.
            database.connection().executescript("VACUUM; PRAGMA max_page_count = 1")
        assert (await served.http.get("/healthz")).status_code == 503
        [finding] = [finding for finding in await examine(fabric) if finding.level == "error"]
    assert "full" in finding.message and "Free space" in finding.fix


@pytest.mark.in_memory
async def test_a_store_that_does_not_answer_is_no_finding(where):
    with pytest.raises(Unavailable, match="out of reach"):
        await errors(where | {"store": f"redis://127.0.0.1:{free_port()}/0"})
