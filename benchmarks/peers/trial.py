"""One contender, once: fresh processes and a fresh queue, in the peers' own environment."""

import asyncio
import compileall
import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from reach_mq.transport import transport_for
from tests.support import Process, eventually

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
VENV = ROOT / ".venv-bench"
PYTHON = VENV / "bin/python"
# What a producer has to import, for the two libraries that the target compares.
IMPORTS = {"reach": "from reach_mq import Client", "faststream": "from faststream.rabbit import RabbitBroker"}


class TrialFailed(Exception):
    pass


def install():
    """The project is installed as editable, so only a change of requirements calls for another install."""
    # As pip does for the peers. Under PYTHONDONTWRITEBYTECODE, each import would compile our source anew.
    compileall.compile_dir(ROOT / "reach_mq", quiet=1)
    requirements, stamp = HERE / "requirements.txt", VENV / "installed"
    wanted = requirements.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing the peers into {VENV.name}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run(
        [*pip, "-r", requirements, "--editable", f"{ROOT}[redis,postgres]"], check=True, stdout=sys.stderr
    )
    stamp.write_bytes(wanted)


def needs_postgres(contender):
    return bool({"dbos", "postgres"} & set(contender.split(":")))


def run_trial(contender, workload_settings, broker, redis, postgres):
    name, *options = contender.split(":")
    namespace = f"bench{secrets.token_hex(4)}"
    redis = redis if "redis" in options else None
    with tempfile.TemporaryDirectory() as scratch:
        counter = Path(scratch, "counter")
        counter.write_bytes(bytes(8 * 64))
        settings = workload_settings | {
            "url": broker.url,
            "redis_url": redis and redis.url,
            "postgres_url": postgres.url_of(postgres.create_database())
            if needs_postgres(contender)
            else None,
            "processes": {"broker": broker.pid} | ({"redis": redis.pid} if redis else {}),
            "namespace": namespace,
            "queue": f"{namespace}.cap.echo",
            "options": dict(option.partition("=")[::2] for option in options),
            "scratch": scratch,
            "counter": str(counter),
        }
        try:
            result = _worker_and_producer(name, settings)
        finally:
            broker.delete_namespace(namespace)
    if contender in IMPORTS:
        result["idle"]["import_ms"] = _import_ms(IMPORTS[contender])
    return result


def _worker_and_producer(name, settings):
    child = [PYTHON, "-m", "benchmarks.peers.child"]
    log = Path(settings["scratch"], "worker.log")
    with ExitStack() as stack:
        try:
            if name == "dbos":
                settings["processes"] = {}
            else:
                worker = Process([*child, "worker", name], log, _environment(settings), ROOT)
                settings["processes"]["worker"] = stack.enter_context(closing(worker)).pid
                asyncio.run(_await_consumer(settings["url"], settings["queue"], worker))
            producer = subprocess.run(
                [*child, "producer", name],
                env=_environment(settings),
                cwd=ROOT,
                stdout=subprocess.PIPE,
                timeout=90 + 10 * settings["seconds"],
                check=True,
            )
        except (AssertionError, subprocess.SubprocessError) as error:
            output = log.read_text(errors="replace")[-2000:] if log.exists() else ""
            raise TrialFailed(f"{error}\nThe worker's last output:\n{output}") from None
    return json.loads(producer.stdout)


def _environment(settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("REACH_")}
    return inherited | {"BENCH_SETTINGS": json.dumps(settings)}


async def _await_consumer(url, queue, worker):
    async def consuming():
        assert worker.returncode is None, "The worker ended before it consumed."
        depth = await transport.depth(queue)
        return depth and depth.consumers

    transport = transport_for([url], "benchmark")
    await transport.open()
    try:
        await eventually(consuming, timeout=60)
    finally:
        await transport.close()


def _import_ms(statement):
    """In a fresh interpreter, so that the standard library's modules count too."""
    code = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return 1e3 * float(subprocess.check_output([PYTHON, "-c", code], cwd=ROOT))
