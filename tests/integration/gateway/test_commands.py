"""`reach serve` and `reach mcp` when something is missing, commands over a gateway, and its outages."""

import asyncio
import json
import socket
import subprocess
import sys

import pytest

from tests.support import Proxy, eventually
from tests.support.gateway import gateway, problem


@pytest.mark.parametrize(
    ("command", "missing", "extra"), [("serve", "fastapi", "[server]"), ("mcp", "mcp", "[mcp]")]
)
def test_a_missing_extra_is_named(command, missing, extra):
    program = f"import sys; sys.modules[{missing!r}] = None; from reach_mq.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, command], capture_output=True, text=True)
    assert (done.returncode, f"reach-mq{extra}" in done.stderr) == (2, True)


def test_what_keeps_the_gateway_from_starting_is_said_in_one_line(offline_reach):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, code, hint in [
            (["--host", "0.0.0.0", "--port", "0"], 2, "REACH_API_TOKEN"),
            (["--port", str(taken.getsockname()[1])], 2, "Cannot listen"),
            (["--port", "0"], 3, "broker"),
        ]:
            done = offline_reach.run("serve", *arguments)
            assert (done.returncode, hint in done.stderr, "Traceback" in done.stderr) == (code, True, False)


async def test_a_task_submitted_to_a_gateway_can_be_awaited_and_cancelled_there(offline_reach, served):
    async def reach(*arguments):
        done = await asyncio.to_thread(offline_reach.run, *arguments, "--url", served.url, "--json")
        return done.returncode, json.loads(done.stdout) if done.stdout else done.stderr

    _, added = await reach("submit", "math.add", "a=2")
    code, task = await reach("task", added["task_id"], "--wait")
    assert (code, task["result"]) == (0, {"total": 3})
    _, held = await reach("submit", "hold")
    code, task = await reach("task", held["task_id"], "--cancel")
    assert (code, task["status"]) == (0, "cancelled")
    code, message = await reach("task", "nope")
    assert (code, "No task `nope`" in message) == (1, True)


@pytest.mark.parametrize("lost", ["url", "store"])
async def test_in_an_outage_the_gateway_says_503_and_then_recovers(where, redis_server, lost):
    where = where | {"store": redis_server.url}
    with Proxy(where[lost]) as proxy:
        async with gateway(where | {lost: proxy.url}) as served:

            async def health_is(status):
                return (await served.http.get("/healthz")).status_code == status

            proxy.refuse()
            proxy.cut()
            await eventually(lambda: health_is(503))
            assert str(proxy.port) not in (await served.http.get("/healthz")).text
            assert problem(await served.http.get("/v1/queues")) == (503, "unavailable")
            proxy.resume()
            await eventually(lambda: health_is(200))
            assert (await served.http.get("/v1/queues")).status_code == 200
