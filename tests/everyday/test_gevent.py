"""`SyncClient` in a process that gevent has patched."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from reach_mq import Agent, File
from tests.support import Process, eventually_sync, free_port
from tests.support.django_site import create_site
from tests.support.gateway import spawn_gateway
from tests.support.recipes import write_files

PATCH = "from gevent import monkey; monkey.patch_all()\n"
IMPORT = "import reach_mq.client.client, reach_mq.client.sync; client = reach_mq.SyncClient()\n"
CONNECT = "client.call('order.count').unwrap()\n"
# What gunicorn's configuration and the end of wsgi.py hold. Django itself cannot be loaded before the patch.
STARTS = {
    "plain": ("", ""),
    "preloaded": (PATCH + "preload_app = True", "from shop_views import client\n" + CONNECT),
    "connected before the patch": (
        "import early",
        "import early, shop_views; shop_views.client = early.client",
    ),
}


@pytest.mark.parametrize("start", STARTS)
def test_django_views_call_and_then_query_under_gunicorn(start, reach, where, postgres, tmp_path):
    create_site(tmp_path, postgres)
    reach.spawn("worker", "shop_agent.py").wait_for("worker ready")
    configuration, end_of_wsgi = STARTS[start]
    wsgi = (tmp_path / "mysite/wsgi.py").read_text() + end_of_wsgi
    files = {"gunicorn.conf.py": configuration, "mysite/wsgi.py": wsgi, "early.py": IMPORT + CONNECT}
    write_files(tmp_path, files)
    address = f"127.0.0.1:{free_port()}"
    options = ["-k", "gevent", "-b", address, "--no-control-socket"]
    command = [sys.executable, "-m", "gunicorn", *options, "mysite.wsgi"]
    env = reach.environment({"REACH_URL": where["url"].replace("127.0.0.1", "localhost")})
    gunicorn = Process(command, tmp_path / "gunicorn.log", env, tmp_path)
    try:
        gunicorn.wait_for("Booting worker")
        with httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as http:
            with ThreadPoolExecutor(20) as browsers:
                responses = list(browsers.map(http.post, ["/order", "/progress"] * 20))
            assert {response.status_code for response in responses} == {200}, gunicorn.output
            eventually_sync(lambda: http.get("/progress").json() == {"total": 20, "confirmed": 20})
        gunicorn.terminate()
        assert gunicorn.wait() == 0
        assert "Worker exiting" in gunicorn.output
        assert not {"Traceback", "[ERROR]", "[CRITICAL]"} & set(gunicorn.output.split()), gunicorn.output
    finally:
        gunicorn.close()


EVERY_METHOD = """
import asyncio, os, gevent
from reach_mq import File

def at_once(function, count):
    greenlets = [gevent.spawn(function, n) for n in range(count)]
    return [greenlet.get() for greenlet in greenlets]

# None of these ends until all have begun, so a wait that blocked other greenlets would never end.
assert at_once(lambda n: client.call("meet", {"n": n, "of": 100}).unwrap(), 100) == list(range(100))
assert asyncio._get_running_loop() is None

def use_every_method(n):
    task = client.submit("count", {"to": 2}, updates=True)
    assert client.task(task.id).result(60).unwrap() == [0, 1]
    assert [update.data for update in task.updates() if update.kind == "chunk"] == [0, 1]
    assert list(client.stream("count", {"to": 3})) == [0, 1, 2]
    items = [{"to": to} for to in range(6)]
    assert [len(reply.result) for reply in client.map("count", items, window=4)] == list(range(6))
    assert sorted(len(reply.result) for reply in client.map("count", items, ordered=False)) == list(range(6))

at_once(use_every_method, 5)

for _ in range(2):
    content = os.urandom(2_000_000)
    reply = client.call("copy", {"file": File.from_bytes(content)})
    assert client.file(reply.unwrap()).read_sync() == content

try:
    client.task("unknown").status()
except reach_mq.ReachError as error:
    print(error.code)
"""
GIVING_UP = """
import gevent

task = client.submit("meet", {"n": 0, "of": 2})
with gevent.Timeout(0.05, False):
    print(task.result())
killed = gevent.spawn(task.result)
gevent.sleep(0)
killed.kill()
print(client.call("meet", {"n": 1, "of": 2}).unwrap(), task.result().unwrap())

waiting = gevent.spawn(client.submit("meet", {"n": 2, "of": 4}).result)
gevent.sleep(0)
client.close()
waiting.join()
print(waiting.successful(), client.call("meet", {"n": 3, "of": 4}).unwrap())
"""
CLOSING_AND_FORKING = """
import os, sys, gevent, psutil

def leftovers_after_a_call():
    with client:
        client.call("count", {"to": 1}).unwrap()
    return psutil.Process().num_fds()

first = leftovers_after_a_call()
for _ in range(5):
    leftovers_after_a_call()
with gevent.Timeout(30):
    while psutil.Process().num_threads() > 1 or psutil.Process().num_fds() > first:
        gevent.sleep(0.01)

task = client.submit("meet", {"n": 0, "of": 2})
if not (child := os.fork()):
    sys.exit(client.call("meet", {"n": 7, "of": 2}).unwrap())
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), task.result(60).unwrap())
"""


@pytest.fixture
async def python(fleet, reach):
    """Runs a program beside a worker, and gives the finished process."""
    agent, arrived, arrival = Agent("meeting"), [], asyncio.Condition()

    @agent.capability("meet", concurrency=100)
    async def meet(n: int, of: int) -> int:
        async with arrival:
            arrived.append(n)
            arrival.notify_all()
            await arrival.wait_for(lambda: len(arrived) >= of)
        return n

    @agent.capability("count")
    async def count(to: int):
        for n in range(to):
            yield n

    @agent.capability("copy")
    async def copy(file: File) -> File:
        return File.from_bytes(await file.read())

    async def python(code, env=None):
        options = {"env": reach.environment(env), "capture_output": True, "text": True, "timeout": 90}
        done = await asyncio.to_thread(subprocess.run, [sys.executable, "-c", code], **options)
        assert done.returncode == 0, done.stderr
        return done

    await fleet.start(agent)
    return python


@pytest.fixture
def where(where, request, monkeypatch, tmp_path):
    monkeypatch.setenv("REACH_FILES_URL", (tmp_path / "files").as_uri())
    if getattr(request, "param", None) == "redis":
        where["store"] = request.getfixturevalue("redis_server").url.replace("127.0.0.1", "localhost")
    return where


@pytest.mark.parametrize("where", ["sqlite", "redis"], indirect=True)
@pytest.mark.parametrize("start", [PATCH + IMPORT, IMPORT + PATCH], ids=["patched first", "imported first"])
async def test_many_greenlets_use_every_method(python, where, start):
    done = await python(start + EVERY_METHOD, {"REACH_URL": where["url"].replace("127.0.0.1", "localhost")})
    assert done.stdout == "task_not_found\n"
    assert "Traceback" not in done.stderr


async def test_many_greenlets_use_every_method_through_a_gateway(python, reach):
    url = (await spawn_gateway(reach)).url.replace("127.0.0.1", "localhost")
    env = {"REACH_URL": url, "REACH_STORE_URL": None, "REACH_FILES_URL": None}
    done = await python(PATCH + IMPORT + EVERY_METHOD, env)
    assert (done.stdout, done.stderr) == ("task_not_found\n", "")


async def test_a_timeout_a_kill_or_a_close_ends_a_wait_and_spoils_nothing(python):
    assert (await python(PATCH + IMPORT + GIVING_UP)).stdout == "1 0\nFalse 3\n"


async def test_closing_leaves_nothing_behind_and_a_forked_child_connects_anew(python, where):
    env = {"REACH_URL": where["url"].replace("127.0.0.1", "localhost")}
    done = await python(PATCH + IMPORT + CLOSING_AND_FORKING, env)
    assert (done.stdout, done.stderr) == ("7 0\n", "")


LOOKING_UP_NAMES = """
import asyncio, gevent

async def look_up():
    await asyncio.gather(*(asyncio.get_running_loop().getaddrinfo("localhost", 1) for _ in range(8)))

client._runtime.run(look_up())
gevent.sleep(0.2)  # The client's thread falls asleep, as in an idle program.
print("done")
"""


async def test_a_program_exits_with_an_open_client_that_has_looked_up_names(python):
    done = await python("import asyncio, concurrent.futures.thread\n" + PATCH + IMPORT + LOOKING_UP_NAMES)
    assert (done.stdout, done.stderr) == ("done\n", "")


async def test_a_program_without_gevent_does_not_get_it(python):
    code = "import sys; client.call('count', {'to': 1}).unwrap(); print('gevent' in sys.modules)"
    assert (await python(IMPORT + code)).stdout == "False\n"
