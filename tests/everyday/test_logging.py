"""An app sets up `logging` or structlog in its own way. It gets its lines, and ours are never silenced."""

import sys
import textwrap

import pytest

from tests.support import Process, eventually_sync

APP = """
import contextlib, logging, logging.config, sys
import structlog
from reach_mq import Agent, Worker

def to_file(level="INFO", **more):
    handlers = {{"file": {{"class": "logging.FileHandler", "filename": "app.log"}}}}
    root = {{"handlers": ["file"], "level": level}}
    logging.config.dictConfig({{"version": 1, "handlers": handlers, "root": root, **more}})

def set_up():
{set_up}

@contextlib.asynccontextmanager
async def lifespan():
    if {when!r} == "lifespan":
        set_up()
    yield

if {when!r} == "import":
    set_up()
agent = Agent("shop", lifespan=lifespan)

@agent.capability("sell")
def sell() -> None:
    if {when!r} == "handler":
        set_up()
    logging.getLogger("shop").debug("small detail")
    logging.getLogger("shop").info("from stdlib")
    structlog.get_logger().info("from structlog", item=7)
    raise ValueError("no stock at redis://:" + "s3" + "cret@db/0")

if __name__ == "__main__":
    import asyncio
    asyncio.run(Worker(agent).run())
"""
TO_FILE = {
    "dictConfig": "to_file()",
    "basicConfig": "logging.basicConfig(filename='app.log', level='INFO')",
    "addHandler": "logging.root.addHandler(logging.FileHandler('app.log'))",
}


def write_app(scene, set_up, when="import"):
    (scene.folder / "app.py").write_text(APP.format(set_up=textwrap.indent(set_up, "    "), when=when))


def sell(scene, set_up, *args, when="import"):
    """Gives the worker, stopped after one failed task."""
    write_app(scene, set_up, when)
    worker = scene.worker(*args, target="app.py")
    assert scene.client.call("sell", timeout=30).error.code == "handler_error"
    scene.stop(worker)
    (raised,) = worker.logs("handler raised")
    assert "ValueError: no stock" in raised["exception"]
    assert worker.output.count("task ended") == len(worker.logs("task ended")) == 1
    assert "s3cret" not in worker.output and "Logging error" not in worker.output
    return worker


def apps_file(scene):
    return (scene.folder / "app.log").read_text()


@pytest.mark.parametrize("when", ["import", "lifespan", "handler"])
@pytest.mark.parametrize("way", TO_FILE)
def test_the_apps_file_and_stderr_each_get_every_line_once(scene, way, when):
    worker = sell(scene, TO_FILE[way], when=when)

    for text in ("from stdlib", "from structlog", "handler raised", ", in sell", "task ended"):
        assert (apps_file(scene).count(text), worker.output.count(text)) == (1, 1), text
    assert "s3cret" not in apps_file(scene)


def test_so_it_is_in_a_child_process(scene):
    worker = sell(scene, "to_file()", "--processes", 1)
    assert apps_file(scene).count("from stdlib") == len(worker.logs("from stdlib")) == 1


def test_the_apps_level_holds_for_its_handlers_and_ours_for_stderr(scene):
    worker = sell(scene, "to_file('ERROR')")
    assert "handler raised" in apps_file(scene) and "worker ready" not in apps_file(scene)
    assert worker.logs("worker stopped")


def test_the_apps_debug_lines_stay_in_its_file(scene):
    worker = sell(scene, "to_file('DEBUG')")
    assert "small detail" in apps_file(scene) and "small detail" not in worker.output


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_the_apps_console_format_replaces_ours_for_its_own_lines(scene, stream):
    worker = sell(scene, f"logging.basicConfig(stream=sys.{stream}, format='SHOP %(message)s')")
    assert worker.output.count("from stdlib") == worker.output.count("SHOP from stdlib") == 1


@pytest.mark.parametrize("set_up", ["logging.basicConfig(level='INFO')", "logging.debug('stray')"])
def test_a_handler_that_nobody_chose_leaves_all_lines_in_our_format(scene, set_up):
    worker = sell(scene, set_up)
    assert len(worker.logs()) == len(worker.output.splitlines())
    assert [line["capability"] for line in worker.logs("from stdlib")] == ["sell"]


@pytest.mark.parametrize("when", ["import", "lifespan"])
def test_the_apps_structlog_processors_are_used(scene, when):
    renderer = "structlog.processors.KeyValueRenderer(key_order=['event', 'item'])"
    worker = sell(scene, f"structlog.configure(processors=[{renderer}])", when=when)
    lines = [line for line in worker.output.splitlines() if "from structlog" in line]
    assert lines == ["event='from structlog' item=7"]


def test_the_apps_structlog_loggers_are_used(scene):
    factory = "structlog.WriteLoggerFactory(open('app.log', 'w'))"
    worker = sell(scene, f"structlog.configure(logger_factory={factory})")
    assert "from structlog" in apps_file(scene) and "from structlog" not in worker.output


@pytest.fixture
def run_script(scene):
    def run_script(set_up):
        write_app(scene, set_up)
        script = Process(
            [sys.executable, "app.py"], scene.folder / "out", scene.reach.environment(), scene.folder
        )
        scene.callback(script.close)
        eventually_sync(lambda: scene.exists("queues", "cap.sell"))
        eventually_sync(lambda: scene.client.call("sell", timeout=30).error.code == "handler_error")
        script.terminate()
        assert script.wait() == 0
        return script

    return run_script


def test_a_script_that_disables_existing_loggers_still_gets_ours(scene, run_script):
    assert run_script("to_file()").output.count("handler raised") == 0
    for text in ("worker ready", "from stdlib", ", in sell", "task ended"):
        assert apps_file(scene).count(text) == 1, text


def test_a_script_without_logging_shows_tracebacks(run_script):
    output = run_script("pass").output
    assert output.count(", in sell") == 1
    assert "s3cret" not in output and "worker ready" not in output
