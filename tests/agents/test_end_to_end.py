"""The agent of docs/how-to/frameworks.md in processes of its own: called over A2A, and killed in mid-run."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from functools import partial

import pytest

from reach_mq import Worker
from tests.support.a2a import message, parts_of, sdk_client, state, text_after
from tests.support.chat_model import ScriptedModel
from tests.support.gateway import spawn_gateway
from tests.support.recipes import recipe
from workers import shop


def env_for(model):
    return {
        "OPENAI_BASE_URL": f"{model.url}/v1",
        "OPENAI_API_KEY": "k3y",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }


async def test_it_goes_on_without_repeating_a_finished_request_asks_and_ends_right(reach, tmp_path):
    (tmp_path / "support.py").write_text(recipe("support.py", "frameworks.md"))
    turns = [
        ("Let me look.", ("order_lookup", {"order_id": "A1002"}), ("refund_policy", {})),
        ("That can be refunded.", ("pay_refund", {"order_id": "A1002", "amount_fen": 39_900})),
        ("Your money is on its way.",),
    ]
    reached, killed = threading.Event(), threading.Event()

    def hold_the_second_turn(turn, word):
        if (turn, word) == (2, "can ") and not killed.is_set():
            reached.set()
            killed.wait(60)

    with ScriptedModel(*turns) as model:
        model.after_word = hold_the_second_turn
        env = env_for(model) | {"REACH_LEASE": "2"}
        first = reach.spawn("worker", "support.py", "workers.shop", env=env)
        gateway = await spawn_gateway(reach, "--expose", "support.*")
        await asyncio.to_thread(first.wait_for, "worker ready")
        async with sdk_client(gateway.url) as client:
            events, stream = [], client.stream(message("My headphones from A1002 are broken."))
            while not text_after(events).endswith("That can "):
                events.append(await anext(stream))
            first.kill()
            killed.set()
            second = reach.spawn("worker", "support.py", "workers.shop", env=env)
            events += [event async for event in stream]
            assert text_after(events) == "Let me look.\n\nThat can be refunded."
            status = events[-1]["statusUpdate"]
            question = 'Allow `pay_refund` with {"order_id":"A1002","amount_fen":39900}?'
            assert (state(status), status["status"]["message"]["parts"][0]["text"]) == (
                "input_required",
                question,
            )
            assert second.logs("refund paid") == []
            task = await client.send(message("yes", task=events[0]["task"]))
    assert (state(task), parts_of(task)) == ("completed", [{"text": "Your money is on its way."}])
    assert model.turns == [1, 2, 2, 3]
    order, policy, paid = model.told()
    assert (json.loads(order)["order"]["order_id"], "30 days" in policy, paid) == (
        "A1002",
        True,
        "Paid 39900 for A1002.",
    )
    assert [len(worker.logs("refund paid")) for worker in (first, second)] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai_agents_tools.py", "langchain_tools.py"])
async def test_a_recipe_gives_its_framework_the_capabilities(where, tmp_path, name):
    (tmp_path / name).write_text(recipe(name, "frameworks.md"))
    turns = [
        ("", ("order_lookup", {"id": "A1002"})),
        ("", ("order_lookup", {"order_id": "A1002"})),
        ("Delivered.",),
    ]
    with ScriptedModel(*turns) as model:
        async with Worker(shop.agent, **where, grace=0):
            names = {"REACH_URL": "url", "REACH_STORE_URL": "store", "REACH_NAMESPACE": "namespace"}
            env = os.environ | env_for(model) | {variable: where[key] for variable, key in names.items()}
            run = partial(subprocess.run, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
            ran = await asyncio.to_thread(run, [sys.executable, name])
    assert (ran.stdout, ran.returncode) == ("Delivered.\n", 0), ran.stderr
    offered = {tool["function"]["name"]: tool["function"] for tool in model.requests[0].body["tools"]}
    assert offered["order_lookup"]["parameters"]["required"] == ["order_id"]
    missing, found = model.told()
    assert ("error" in json.loads(missing), json.loads(found)["order"]["order_id"]) == (True, "A1002")


@pytest.mark.slow
def test_the_example_test_passes(tmp_path):
    for name in ("support.py", "test_support.py"):
        (tmp_path / name).write_text(recipe(name, "frameworks.md"))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--disable-plugin-autoload",
        "-p",
        "asyncio",
        "--asyncio-mode=auto",
    ]
    with ScriptedModel() as model:
        ran = subprocess.run(
            command, cwd=tmp_path, env=os.environ | env_for(model), capture_output=True, text=True
        )
    assert ("1 passed" in ran.stdout, model.requests) == (True, []), ran.stdout
