"""What commands give to scripts, as facts: their exit codes, and the fields and error codes of `--json`.

Unlike those in `surface/`, these need a broker and a worker.
"""

import json
import re
import shlex

import httpx

from tests.release.desk import desk
from tests.release.pins import HERE
from tests.release.shop import shop
from tests.support import eventually_sync, free_port

shop_agent, desk_agent = shop(troubled=True), desk(troubled=True)

# In this order, each beside a text that its output has once the commands before it have taken effect.
COMMANDS = {
    "call shop.quote item=tea --key k1 --json": "",
    "call shop.quote item=cup --key k1 --json": "",
    "call shop.quote item=gone --json": "",
    "call shop.quote --json": "",
    "call shop.qoute --json": "",
    "call shop.quote item=tea --agent nobody --json": "",
    "submit shop.quote item=slow --task-id late --expires 0.01": "",
    "task late --wait --json": "",
    "call shop.report --stream --json": "",
    "call shop.quote --priority 10": "",
    "call shop.quote --no-such-flag": "",
    "submit shop.quote item=bug --task-id buggy --json": "",
    "task buggy --wait --json": "",
    "submit shop.charge item=lost --task-id lost": "",
    "task lost --wait --json": "",
    "dead list --json": "outcome_unknown",
    "dead show buggy": "",
    "dead replay lost --json": "",
    "dead purge buggy --json": "",
    "settle lost --result {} --json": "",
    "settle buggy --failed --json": "",
    "submit desk.refund order=A1 --task-id refund --meta tenant=acme": "",
    "task refund --json": '"suspended"',
    "tasks --status waiting --json": "",
    "trace refund --json": '"suspended"',
    "queues --json": "",
    "signal refund approval --data 7 --json": "",
    "signal refund approval --data true --json": "",
    "signal refund approval --data false --json": "",
    "task refund --wait --json": "",
    "submit shop.quote item=tea --task-id later --delay 600": "",
    "task later --cancel --json": "",
    "task nothing --json": "",
    "trace nothing --json": "",
    "usage --by tenant --json": "",
    "usage --budget nothing --json": "",
    "schedules --json": '"succeeded"',
    "schedules pause often --json": '"succeeded"',
    "schedules run often --json": "",
    "schedules resume nothing --json": "",
    "weight shop@1.0.0 50 --json": "",
    "alias shop.cost shop.quote": "",
    "alias shop.ship shop.quote": "",
    "pause shop.ship": "",
    "resume shop.ship": "",
    "capabilities shop.quote --json": "",
    "agents --json": '"succeeded"',
    "token create billing --allow shop.*": "",
    "token list --json": "",
    "token revoke billing": "",
    "token revoke nobody": "",
    "store upgrade": "",
    "doctor --json": "",
    "broker status --json": "",
    "check workflow.json --json": "",
    "check wrong.yaml --json": "",
    "worker no_such_module": "",
}
# What is below these comes from users or from pydantic, or depends on who wins a race.
OPAQUE = {
    "result",
    "params",
    "data",
    "value",
    "schema",
    "input_schema",
    "output_schema",
    "details",
    "skipped",
}


def facts(reach):
    (reach.folder / "workflow.json").write_bytes((HERE / "files/workflow.json").read_bytes())
    (reach.folder / "wrong.yaml").write_text("workflow: a.b\nnodes: 1\n")
    port = free_port()
    targets = [f"{__name__}:shop_agent", f"{__name__}:desk_agent"]
    worker = reach.spawn("worker", *targets, "--health-host", "127.0.0.1", "--health-port", port)
    worker.wait_for("worker ready")
    for line, sign in COMMANDS.items():
        yield from _command(f"reach {line}", _run_until(reach, line, sign))
    away = {"REACH_URL": f"amqp://127.0.0.1:{free_port()}/"}
    yield from _command("reach queues, with no broker", reach.run("queues", env=away))
    yield from _probes(f"http://127.0.0.1:{port}")
    worker.terminate()
    yield f"reach worker, after SIGTERM: exits with {worker.wait()}"


def _run_until(reach, line, sign):
    def run():
        done = reach.run(*shlex.split(line))
        return sign in done.stdout and done

    return eventually_sync(run)


def _command(owner, done):
    yield f"{owner}: exits with {done.returncode}"
    if done.stdout.startswith(("{", "[")):
        lines = done.stdout.splitlines() if "--stream" in owner else [done.stdout]
        fields = {field for line in lines for field in _fields(json.loads(line), "$")}
        yield from (f"{owner}: {field}" for field in sorted(fields))


def _fields(value, at):
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{at}[]")
    elif isinstance(value, dict):
        for name, field in value.items():
            yield f"{at}.{name} is {field}" if f"{at}.{name}" == "$.error.code" else f"{at}.{name}"
            if name not in OPAQUE:
                yield from _fields(field, f"{at}.{name}")


def _probes(url):
    pages = {path: httpx.get(url + path, trust_env=False) for path in ("/livez", "/readyz", "/metrics")}
    yield from (f"a worker's {path}: answers {page.status_code}" for path, page in pages.items())
    for name, kind in re.findall(r"(?m)^# TYPE (\S+) (\w+)", pages["/metrics"].text):
        yield f"a worker's /metrics: {name} is a {kind}"
