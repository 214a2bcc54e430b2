"""A broker user who lacks a right is told so by `reach doctor` and by a worker's start."""

import asyncio
import time

import aiormq
import pika
import pytest

from reach_mq import Worker
from reach_mq.admin.doctor import examine
from reach_mq.fabric import preflight
from reach_mq.protocol.errors import ConfigError
from tests.integration.rights import all_but, connection_to, errors
from tests.support.fleet import echo_agent


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """So that a loaded machine does not pass for a broker under an alarm."""
    monkeypatch.setattr(preflight, "PATIENCE", 60)
    monkeypatch.setattr("reach_mq.admin.doctor.ALARM_PATIENCE", 60)


@pytest.mark.parametrize(
    ("right", "name"),
    [
        ("write", "amq.default"),
        ("write", "reach.tasks"),
        ("write", "reach.results"),
        ("write", "reach.control"),
        ("write", "reach.delay."),
        ("configure", "reach.delay."),
        ("read", "reach.delay."),
        ("configure", "reach.cap."),
        ("read", "reach.cap."),
    ],
)
async def test_a_missing_right_is_named(restricted, right, name):
    where = restricted(**{right: all_but(name)})
    refused = f"'{name.replace('reach', where['namespace'])}"
    [finding] = await errors(where)
    assert finding.check == "rights" and refused in finding.message
    assert r"amq\.default" in finding.fix
    with pytest.raises(ConfigError) as refusal:
        async with Worker(echo_agent(), **where):
            pass
    assert refused in refusal.value.message


@pytest.mark.parametrize("name", ["reach.reply.", "reach.dead."])
async def test_doctor_tries_the_queues_of_replies_and_dead_letters(restricted, name):
    [finding] = await errors(restricted(configure=all_but(name)))
    assert finding.check == "rights"


def test_the_commands_exit_with_1_and_2(restricted, reach):
    env = {"REACH_URL": restricted(write=r"^reach\.")["url"]}
    doctor = reach.run("doctor", env=env)
    assert doctor.returncode == 1 and "'amq.default'" in doctor.stdout
    worker = reach.run("worker", "workers.text", env=env)
    assert worker.returncode == 2 and "'amq.default'" in worker.stderr
    assert "Traceback" not in doctor.stderr + worker.stderr


async def test_a_user_may_be_kept_to_its_own_topics(restricted, broker):
    where = restricted()
    name = where["namespace"]
    only_echo = {"exchange": f"{name}.tasks", "write": "^echo$", "read": "^echo$"}
    broker.api(f"topic-permissions/%2F/{name}", "PUT", only_echo)
    async with Worker(echo_agent(), **where) as worker:
        assert worker.ready


async def test_a_refusal_is_understood_however_soon_it_comes(restricted, monkeypatch):
    publish = aiormq.Channel.basic_publish
    loop = asyncio.get_running_loop()

    def stall(turns):
        """The broker's refusal arrives during the stall, and so in a chosen turn of the loop."""
        loop.call_soon(stall, turns - 1) if turns else time.sleep(0.02)

    async def publish_and_stall(*arguments, **options):
        await publish(*arguments, **options)
        stall(turns)

    monkeypatch.setattr(aiormq.Channel, "basic_publish", publish_and_stall)
    async with connection_to(restricted(write=all_but("amq.default"))) as fabric:
        for turns in range(10):  # noqa: B007
            with pytest.raises(ConfigError, match=r"amq\.default"):
                await fabric.transport.try_publishing("")


async def test_the_trials_reach_nobody_and_leave_nothing(where, broker):
    name = where["namespace"]

    def names():
        return broker.names("queues", name), broker.names("exchanges", name)

    async with connection_to(where) as fabric:
        with pika.BlockingConnection(pika.URLParameters(where["url"])) as connection:
            channel = connection.channel()
            everything = channel.queue_declare("", exclusive=True).method.queue
            for exchange in (fabric.topology.tasks, fabric.topology.results, fabric.topology.dead_fallback):
                channel.queue_bind(everything, exchange, "#")
            before = await asyncio.to_thread(names)
            await preflight.check(fabric)
            assert {finding.level for finding in await examine(fabric)} == {"ok"}
            assert await asyncio.to_thread(names) == before
            assert channel.basic_get(everything) == (None, None, None)
