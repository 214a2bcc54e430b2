"""Each finding of `reach doctor`."""

import json
import time
from datetime import timedelta

from reach_mq import Agent
from reach_mq.admin.controls import set_paused
from reach_mq.admin.doctor import examine
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.control import Heartbeat
from reach_mq.protocol.messages import utc_now
from reach_mq.settings import Settings
from tests.support import Redis, eventually
from tests.support.fleet import echo_agent


async def complaints(fabric, check):
    found = [each for each in await examine(fabric) if each.check == check and each.level != "ok"]
    assert all(each.fix for each in found)
    return [f"{each.level}: {each.message} {each.fix}" for each in found]


async def test_a_sound_fabric(fleet):
    await fleet.start(echo_agent(), echo_agent("limited", capability="limited", rate="1/s"))
    findings = json.loads((await fleet.reach("doctor", "--json")).stdout)
    assert [(each["check"], each["level"]) for each in findings] == [
        (check, "ok") for check in ("broker", "alarms", "rights", "store", "workers")
    ]


def test_no_broker(offline_reach):
    done = offline_reach.run("doctor")
    assert done.returncode == 3 and "reach broker up" in done.stderr


async def test_an_unsupported_broker(fleet, monkeypatch):
    monkeypatch.setattr(fleet.fabric.transport, "about", lambda: {"product": "RabbitMQ", "version": "3.9.29"})
    assert await complaints(fleet.fabric, "broker") == [
        "warning: RabbitMQ 3.9.29 is not supported. Use RabbitMQ 3.13 to 4.3."
    ]


async def test_no_store(where, monkeypatch):
    monkeypatch.setattr("reach_mq.settings.LOOPBACK", set())  # as if the broker were on another machine
    async with FabricConnection(Settings.load(url=where["url"], namespace=where["namespace"])) as fabric:
        [found] = await complaints(fabric, "store")
    assert found.startswith("error") and "REACH_STORE_URL" in found


async def test_a_redis_that_can_lose_records(where, tmp_path):
    with Redis(tmp_path / "redis", ["--appendonly", "no", "--maxmemory-policy", "allkeys-lru"]) as redis:
        settings = Settings.load(url=where["url"], store_url=redis.url, namespace=where["namespace"])
        async with FabricConnection(settings) as fabric:
            forgets, evicts = await complaints(fabric, "store")
    assert "appendonly yes" in forgets and "noeviction" in evicts


async def test_workers_with_another_store(fleet, tmp_path):
    await fleet.start(echo_agent())
    other = {"REACH_STORE_URL": f"sqlite:///{tmp_path / 'other.db'}"}
    printed = (await fleet.reach("doctor", env=other, exit_code=1)).stdout
    assert "different stores" in printed and "Fix: Give all the same REACH_STORE_URL" in printed


async def test_clocks_that_are_off(fleet, monkeypatch):
    async def an_hour_behind():
        return time.time() - 3600

    monkeypatch.setattr(await fleet.fabric.store(), "now", an_hour_behind)
    ahead = Heartbeat(instance="far-away", agent="a@1", sent_at=utc_now() + timedelta(seconds=90))
    await fleet.fabric.directory.announce(ahead, "heartbeat")
    await eventually(lambda: fleet.fabric.directory.heard)
    store, instance = await complaints(fleet.fabric, "clock")
    assert "The store's clock is -3" in store and "The clock of far-away is +" in instance


async def test_an_unhealthy_instance_and_dead_letters(fleet, monkeypatch):
    async def fail(_):
        raise RuntimeError("broken")

    monkeypatch.setattr("reach_mq.execution.health.FIRST_PAUSE", 600)
    await fleet.start(echo_agent(work=fail, breaker=2))
    await fleet.calls(2)
    await eventually(lambda: fleet.states() == {"echo@1": "open"})
    [health], [dead] = (
        await complaints(fleet.fabric, "health"),
        await complaints(fleet.fabric, "dead letters"),
    )
    assert "not healthy (state: open)" in health
    assert "dead.echo holds 2" in dead and "reach dead list" in dead


async def test_a_capability_that_nothing_serves(fleet):
    agent = await fleet.start(echo_agent())
    await set_paused(fleet.fabric, "echo", True)
    await eventually(lambda: fleet.states() == {"echo@1": "paused"})
    [idle] = await complaints(fleet.fabric, "consumers")
    assert idle.startswith("warning") and "Its instances are paused" in idle

    await fleet.client.submit("echo")
    await fleet.client.submit("echo", agent="echo")
    await fleet.stop(agent)
    [waiting] = await complaints(fleet.fabric, "consumers")
    assert waiting.startswith("error") and "2 task(s) wait. Start a worker for `echo`" in waiting


async def test_callbacks_that_wait_for_a_gateway(fleet):
    await fleet.start(echo_agent())
    await (await fleet.client.submit("echo", callback_url="http://127.0.0.1/never-called")).result(30)
    [found] = await eventually(lambda: complaints(fleet.fabric, "consumers"))
    assert "reach serve" in found


async def test_pools_with_incompatible_schemas(fleet):
    compatible, incompatible = Agent("echo", "2"), Agent("echo", "10")

    @compatible.capability("echo")
    async def with_an_option(n: int = 0, loud: bool = False) -> int:
        return n

    @incompatible.capability("echo")
    async def without_it(n: int = 0) -> int:
        return n

    await fleet.start(echo_agent(), compatible)
    assert await complaints(fleet.fabric, "schemas") == []
    await fleet.start(incompatible)
    [found] = await complaints(fleet.fabric, "schemas")
    assert "echo@2 and echo@10 offer `echo` with incompatible schemas: only one takes `params.loud`" in found
