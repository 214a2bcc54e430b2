"""A caller whose clock is behind the worker's."""

import asyncio
import json
import subprocess
import sys

from tests.support.fleet import echo_agent

BEHIND = """
import json, time

real_time = time.time
time.time = lambda: real_time() - 30
import reach_mq

with reach_mq.SyncClient() as client:
    replies = [client.call("echo", timeout=10), client.submit("echo", expires=10).result()]
    print(json.dumps([*(reply.error.message for reply in replies), client.call("echo", timeout=60).ok]))
"""


async def test_the_error_names_the_clocks(fleet, reach):
    await fleet.start(echo_agent())
    command = [sys.executable, "-c", BEHIND]
    output = await asyncio.to_thread(subprocess.check_output, command, env=reach.environment())
    called, submitted, with_time_to_spare = json.loads(output)
    assert called.startswith("The clocks disagree") and submitted.startswith("The clocks disagree")
    assert "NTP" in called and with_time_to_spare


async def test_a_deadline_that_has_really_passed_does_not(fleet):
    await fleet.start(echo_agent())
    task = await fleet.client.submit("echo", expires=0)
    assert (await task.result()).error.message.startswith("The task never started")
