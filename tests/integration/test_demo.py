"""`reach demo`, from nothing but a fetched RabbitMQ."""

import asyncio
import json
import re

import httpx

from reach_mq.store import store_for
from tests.support import free_port


def test_the_demo_starts_a_broker_shows_its_tour_and_can_stay_up(fetched_home, offline_reach):
    env, ui_port = {"REACH_URL": f"amqp://guest:guest@127.0.0.1:{free_port()}/"}, free_port()
    done = offline_reach.run("demo", "--ui-port", str(ui_port), env=env, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "text.summarize → A queue holds tasks until a worker is free." in done.stdout
    assert int(re.search(r"finished in place (\d+)", done.stdout)[1]) < 100
    assert "'Open from 9 to 5', on attempt 2" in done.stdout
    assert "399.00" in done.stdout
    assert "ORDER_NOT_FOUND" in done.stdout
    code = re.search(r"asks: Give out voucher (\w+) for ¥50", done.stdout)[1]
    killed = re.search(r"process (\d+), is killed. The task is still waiting", done.stdout)[1]
    assert re.search(rf"goes on in process (\d+) → voucher {code}", done.stdout)[1] != killed
    assert f"http://127.0.0.1:{ui_port}/#/queues" in done.stdout
    assert httpx.get(f"http://127.0.0.1:{ui_port}/").status_code == 200

    (letter,) = json.loads(offline_reach.run("dead", "list", "--json", env=env).stdout)
    assert f"reach dead show {letter['task_id']}" in done.stdout
    assert offline_reach.run("agents", "--json", env=env).stdout == "[]\n"

    kept = offline_reach.spawn("demo", "--keep", env=env).wait_for("until Ctrl-C", timeout=150)
    assert offline_reach.run("call", "faq.search", "query=invoice", env=env).returncode == 0
    assert httpx.get(re.search(r"Console: (\S+)", kept.output)[1], follow_redirects=True).status_code == 200
    kept.terminate()
    assert kept.wait() == 0
    assert offline_reach.run("agents", "--json", env=env).stdout == "[]\n"


async def test_on_a_store_of_the_first_release_the_demo_leaves_out_what_is_durable(reach, where):
    store = store_for(where["store"], where["namespace"], 60)
    await store.open()
    await store.put("meta", "schema", 1)
    done = await asyncio.to_thread(reach.run, "demo")
    schema = (await store.entries("meta"))["schema"]
    await store.close()
    assert (done.returncode, schema) == (0, 1), done.stderr
    assert "4. A dead letter" in done.stdout
    assert "reach store upgrade" in done.stdout
