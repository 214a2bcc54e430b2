"""A handler can be isolated wherever its agent comes from. What cannot is refused before any task."""

import asyncio
import functools
import os
import subprocess
import sys
import threading

import pytest
from pydantic import BaseModel, Field, field_validator

from reach_mq import Agent
from reach_mq.agents.agent import handlers
from reach_mq.cli.targets import load_agents
from reach_mq.protocol.errors import ConfigError
from reach_mq.testing import Fabric
from tests.everyday.isolated import noted
from tests.support.processes import ROOT

LOCK = threading.Lock()


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


async def result_of(agent, capability="work", **params):
    async with Fabric(agent) as fabric:
        return (await fabric.client.call(capability, params)).unwrap()


SERVICE = """
import os, threading

class Service:
    def __init__(self):
        self.lock = threading.Lock()

    def work(self, n: int = 1):
        with self.lock:
            return [n, os.getpid()]

service = Service()
"""
AGENT = f"""{SERVICE}
from reach_mq import Agent

agent = Agent("worker")
agent.capability("work", isolate=True)(service.work)
"""
# As with Django, the handler's module can be imported only after the target has set something up.
PACKAGE = {
    "shop/__init__.py": "",
    "shop/base.py": "from reach_mq import Agent\nagent = Agent('shop')\nsettings = {}",
    "shop/main.py": "from shop.base import agent, settings\nsettings['n'] = 1\nimport shop.tasks",
    "shop/tasks.py": "import os\nfrom shop.base import agent, settings\nN = settings['n']\n"
    "@agent.capability('work', isolate=True)\ndef work(): return [N, os.getpid()]",
}
MANIFEST = "name: stock\nroute_key: work\nhandler: stock:service.work\nisolate: true\n"


@pytest.mark.parametrize(
    ("target", "files"),
    [
        ("shop.main", PACKAGE),
        ("src/my-agent.py", {"src/my-agent.py": AGENT}),
        ("src/queue.py", {"src/queue.py": AGENT}),
        ("src/stock.yaml", {"src/stock.py": SERVICE, "src/stock.yaml": MANIFEST}),
        (
            "stock.yaml",
            {
                "stock.py": SERVICE.replace("= 1", "= 5"),
                "stock.yaml": f"{MANIFEST}input_schema: {{n: {{type: integer, default: 1}}}}",
            },
        ),
    ],
    ids=["module", "file", "file with a taken name", "manifest", "manifest with a schema"],
)
async def test_each_kind_of_target(tmp_path, target, files):
    write(tmp_path, files)
    [agent] = load_agents([target])
    n, pid = await result_of(agent)
    assert (n, pid != os.getpid()) == (1, True)


def scale(n: int, factor: int):
    return n * factor


async def test_a_partial():
    agent = Agent("scales")
    with pytest.warns(UserWarning, match="can override `factor`"):
        agent.capability("work", isolate=True)(functools.partial(scale, factor=3))
    assert await result_of(agent, n=2) == 6


async def test_a_closure_with_its_own_model_and_its_modules_globals():
    unrelated, calls = threading.Lock(), 10

    class Order(BaseModel):
        items: list[int]

    def count():
        nonlocal calls
        calls += 1

    def work(order: Order) -> Order:
        with LOCK:
            count()
            return Order(items=[*order.items, calls, isinstance(order, Order)])

    agent = Agent("orders")
    agent.capability("work", isolate=True)(work)
    with unrelated:
        assert await result_of(agent, items=[5]) == {"items": [5, 11, 1]}
    assert calls == 10


async def test_local_models_that_nest_recur_and_have_aliases_and_validators():
    class Tree(BaseModel):
        node_id: int = Field(0, serialization_alias="nodeId")
        branches: list["Tree"] = []

        @field_validator("node_id")
        @classmethod
        def _unsigned(cls, value):
            return abs(value)

    def work(tree: Tree, index: int) -> Tree:
        return tree.branches[index]

    agent = Agent("trees")
    agent.capability("work", isolate=True)(work)
    tree = {"branches": [{"nodeId": -7}]}
    assert await result_of(agent, tree=tree, index=0) == {"nodeId": 7, "branches": []}


SCRIPT = """
from __future__ import annotations
import asyncio, os
from contextlib import asynccontextmanager
from pydantic import BaseModel
from reach_mq import Agent, Client, SyncContext, Worker

with open("runs", "a") as runs:
    print(os.getpid(), file=runs)

class Sum(BaseModel):
    total: int

@asynccontextmanager
async def lifespan():
    yield Sum(total=40)

agent = Agent("script", lifespan=lifespan)

@agent.capability("add", isolate=True)
def add(n: int, ctx: SyncContext) -> Sum:
    return Sum(total=ctx.state.total + n)

async def main():
    async with Worker(agent, url="memory://script"), Client("memory://script") as client:
        print((await client.call("add", {"n": 2})).unwrap())

def run():
    asyncio.run(main())
"""
IN_A_SPAWNED_PROCESS = """
import multiprocessing
if __name__ == "__main__":
    (process := multiprocessing.get_context("spawn").Process(target=run)).start()
    process.join()
"""


def python(*arguments):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("ending", "runs"),
    [("run()", 1), ('if __name__ == "__main__":\n    run()', 1), (IN_A_SPAWNED_PROCESS, 2)],
    ids=["unguarded", "guarded", "spawned"],
)
def test_a_script_is_not_run_again(tmp_path, ending, runs):
    write(tmp_path, {"script.py": SCRIPT + ending})
    done = python("script.py")
    assert (done.stdout, done.stderr) == ("{'total': 42}\n", "")
    assert len(noted("runs")) == runs


def test_a_module_that_runs_a_worker_as_it_is_imported_is_refused(tmp_path):
    write(tmp_path, {"script.py": f"{SCRIPT}run()"})
    done = python("-c", "import script")
    assert done.stderr.endswith('Start the worker under `if __name__ == "__main__":`.\n')
    assert len(noted("runs")) == 2


async def test_what_cannot_be_copied_is_refused_at_the_start():
    agent, lock = Agent("locked"), threading.Lock()
    agent.capability("work", isolate=True)(lambda: lock.locked())
    with pytest.raises(ConfigError, match=r"`work` is isolated.*_thread\.lock.*in the `lifespan`"):
        await result_of(agent)


async def test_a_module_that_a_new_process_cannot_import_is_refused_at_the_start(tmp_path):
    write(tmp_path, {"once.py": f"open('lockfile', 'x').close()\n{AGENT}"})
    with pytest.raises(ConfigError, match=r"cannot load it \(FileExistsError"):
        await result_of(*load_agents(["once.py"]))


def test_an_async_def_is_refused_at_registration():
    async def work():
        await asyncio.sleep(0)

    with pytest.raises(ConfigError, match="Make it a `def`"):
        Agent("async").capability("work", isolate=True)(work)


MIXED = """\
name: mixed
keep_params: true
capabilities:
  - {route_key: local, handler: "stock:service.work", isolate: true}
  - {route_key: remote, endpoint: "http://127.0.0.1:1/"}
"""


def test_a_manifest_passes_its_keys_on(tmp_path):
    write(tmp_path, {"stock.py": SERVICE, "mixed.yaml": MIXED})
    policies = [handler.policy for handler in handlers(*load_agents(["mixed.yaml"])).values()]
    assert [(each.isolate, each.keep_params) for each in policies] == [(True, True), (False, True)]


def test_an_endpoint_cannot_be_isolated(tmp_path, offline_reach):
    write(tmp_path, {"mixed.yaml": f"{MIXED}isolate: true"})
    done = offline_reach.run("check", "mixed.yaml")
    assert done.returncode != 0
    assert "`isolate` is for a `handler`" in done.stdout + done.stderr
