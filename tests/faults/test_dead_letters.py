"""`reach dead replay` and `purge`, killed halfway."""

from collections import Counter

import pytest

from tests.support import eventually_sync

COUNT = 150


@pytest.fixture
def letters(scene):
    """The ids of tasks that failed for want of the file `mended`, which is there now."""
    scene.worker(offer="fragile")
    replies = list(scene.client.map("fragile", [{"needs": "mended"}] * COUNT))
    scene.open_gate("mended")
    assert len(scene.bodies("dead.fragile")) == COUNT
    return [reply.task_id for reply in replies]


def killed_midway(scene, *args, after):
    """Kill the command once `after` bytes have passed, and wait until the broker has noticed."""
    proxy = scene.proxy()
    proxy.silence_after(after)
    command = scene.reach.spawn("dead", *args, "--url", proxy.url)
    eventually_sync(lambda: proxy.silent or command.returncode is not None, 60)
    assert command.returncode is None, command.output
    command.kill()
    proxy.refuse()
    queue = f'rabbit_misc:r(<<"/">>, queue, <<"{scene.namespace}.dead.fragile">>)'
    unacked = (
        f"{{ok, Q}} = rabbit_amqqueue:lookup({queue}), rabbit_amqqueue:info(Q, [messages_unacknowledged])"
    )
    eventually_sync(lambda: scene.broker.eval(unacked) == "[{messages_unacknowledged, 0}]")
    return [letter["task_id"] for letter in scene.messages("dead.fragile")]


def test_a_replay_that_is_killed_loses_and_repeats_nothing(scene, letters):
    size, left = len(scene.bodies("dead.fragile")[0]), letters
    for share in (30, 70):
        before, left = left, killed_midway(scene, "replay", "--all", after=size * share + 10_000)
        assert 0 < len(left) < len(before)

    assert scene.reach.run("dead", "replay", "--all").returncode == 0

    eventually_sync(lambda: len(scene.journal.read("end")) >= COUNT)
    scene.stop(*scene.workers)
    assert Counter(run["key"] for run in scene.journal.read("start")) == Counter(letters)
    assert not scene.bodies("dead.fragile") and not scene.bodies("cap.fragile")


def test_a_purge_that_is_killed_takes_only_what_it_was_given(scene, letters):
    size, chosen, others = len(scene.bodies("dead.fragile")[0]), letters[::2], letters[1::2]

    left = killed_midway(scene, "purge", *chosen, after=size * 50 + 10_000)
    assert set(others) < set(left) < set(letters)
    assert len(left) == len(set(left))

    assert scene.reach.run("dead", "purge", *(set(left) - set(others))).returncode == 0
    assert sorted(letter["task_id"] for letter in scene.messages("dead.fragile")) == sorted(others)
    assert not scene.journal.read("start")
