"""The `reach` command, as a user types it."""

import json
import signal
from importlib.metadata import version

import pytest
import typer
from typer.testing import CliRunner

from reach_mq.cli.app import app

AGENT = """
import asyncio, logging, os, pathlib
import structlog
from reach_mq import Agent, Context, Fail, SyncContext

agent = Agent("post", "1")

@agent.capability("post.label", aliases=["label"])
async def label(zip: str, n: int = 1):
    return {"zip": zip, "n": n}

@agent.capability("post.fragile")
def fragile(ctx: SyncContext):
    ctx.log.info("from the context", name="any field")
    structlog.get_logger().info("from structlog")
    logging.getLogger("library").warning("from %s at %s", "stdlib", "redis://:s3cret@db/0")
    if not pathlib.Path("mended").exists():
        raise ValueError("cannot reach amqp://me:s3cret@host/")
    return "fine"

@agent.capability("post.lose")
async def lose(zip: str):
    raise ValueError("lost")

@agent.capability("post.hold")
async def hold(n: int):
    while n > 1 and not pathlib.Path("released").exists():
        await asyncio.sleep(0.05)
    return f"held {n}"

@agent.capability("post.stamp")
async def stamp():
    raise Fail("unavailable", "Out of stamps.")
"""


@pytest.fixture
def worker(reach, tmp_path):
    (tmp_path / "post.py").write_text(AGENT)
    return reach.spawn("worker", "post:agent").wait_for("worker ready")


def parsed(done, code=0):
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def test_call_types_its_params_by_the_schema_and_says_what_is_wrong(reach, worker):
    assert parsed(reach.run("call", "label", "zip=12345", "n=3")) == {"zip": "12345", "n": 3}
    done = reach.run("call", "post.label", "zip=01234", "--params", "-", "--json", input='{"n": 2}')
    assert parsed(done)["result"] == {"zip": "01234", "n": 2}
    for arguments, code, hint in [
        (["post.lable"], 1, "Did you mean `post.label`?"),
        (["label", "zap=1"], 1, "Did you mean `zip`?"),
        (["post.stamp"], 1, "Out of stamps."),
        (["label", "zip"], 2, "not KEY=VALUE"),
        (["label", "--params", "{'zip': 1}"], 2, "not JSON"),
    ]:
        done = reach.run("call", *arguments)
        assert (done.returncode, done.stdout, hint in done.stderr) == (code, "", True), done.stderr


def test_each_runs_a_file_resumes_by_key_and_sends_nothing_from_a_bad_one(reach, worker, tmp_path):
    (tmp_path / "rows.jsonl").write_bytes('\ufeff{"zip": "一"}\r\n\r\n{"zip": "2", "n": 5}\r\n'.encode())
    for replayed in (False, True):
        done = reach.run("call", "label", "n=9", "--each", "rows.jsonl", "--key", "batch", "--json")
        replies = [json.loads(line) for line in done.stdout.splitlines()]
        assert [reply["result"] for reply in replies] == [{"zip": "一", "n": 9}, {"zip": "2", "n": 5}]
        assert [reply["replayed"] for reply in replies] == [replayed] * 2
    (tmp_path / "bad.jsonl").write_text('{"zip": "1"}\n{"zip": \n')
    done = reach.run("submit", "label", "--each", "bad.jsonl")
    assert (done.returncode, "bad.jsonl, line 2" in done.stderr) == (2, True)
    assert len(parsed(reach.run("tasks", "--json"))) == 4


@pytest.mark.parametrize(("key", "advice"), [(["--key", "k"], "again to resume"), ([], "repeats them all")])
def test_ctrl_c_during_each_says_how_far_it_got(reach, worker, tmp_path, key, advice):
    (tmp_path / "rows.jsonl").write_text('{"n": 1}\n{"n": 2}\n{"n": 3}\n')
    command = ["call", "post.hold", "--each", "rows.jsonl", *key]
    batch = reach.spawn(*command)
    batch.wait_for("held 1").send_signal(signal.SIGINT)
    assert batch.wait() == 130
    said = batch.output.splitlines()[-1]
    assert all(part in said for part in ("1 of 3 are done", "may still run", advice)), batch.output
    (tmp_path / "released").touch()
    again = reach.run(*command, "--json")
    assert json.loads(again.stdout.splitlines()[0])["replayed"] == bool(key)
    assert again.stderr == "3 of 3 went well.\n"


def test_submit_each_says_that_the_tasks_were_queued(reach, worker, tmp_path):
    (tmp_path / "rows.jsonl").write_text("{}\n{}\n")
    done = reach.run("submit", "post.stamp", "--each", "rows.jsonl")
    assert (len(done.stdout.split()), done.stderr) == (2, "2 of 2 were queued.\n")


def test_a_worker_collects_the_garbage_of_its_handlers(reach, tmp_path):
    (tmp_path / "litter.py").write_text("""
import weakref
from reach_mq import Agent

agent = Agent("litter", "1")

class Loop:
    def __init__(self):
        self.itself = self

@agent.capability("litter.drop")
async def drop():
    loops = [weakref.ref(Loop()) for _ in range(100_000)]
    return sum(loop() is not None for loop in loops)
""")
    reach.spawn("worker", "litter:agent").wait_for("worker ready")
    assert parsed(reach.run("call", "litter.drop")) < 50_000


def test_a_task_can_be_submitted_found_awaited_and_cancelled(reach, worker, namespace):
    worker.terminate()
    assert worker.wait() == 0
    task_id = parsed(reach.run("submit", "label", "zip=7", "--key", "order-1", "--json"))["task_id"]
    delayed = reach.run("submit", "label", "zip=8", "--delay", "4096").stdout.strip()
    queues = {queue["name"]: queue for queue in parsed(reach.run("queues", "--json"))}
    assert [queues[f"{namespace}.cap.post.label"][field] for field in ("ready", "consumers")] == [1, 0]
    assert any(queue["ready"] for queue in queues.values() if queue["kind"] == "delay")
    assert [t["task_id"] for t in parsed(reach.run("tasks", "--key", "order-1", "--json"))] == [task_id]
    assert parsed(reach.run("tasks", "--status", "queued", "--older-than", "1h", "--json")) == []
    assert parsed(reach.run("task", delayed, "--cancel", "--json"))["status"] == "cancelled"

    reach.spawn("worker", "post.py")
    assert parsed(reach.run("task", task_id, "--wait", "--json"))["result"] == {"zip": "7", "n": 1}
    assert parsed(reach.run("task", delayed, "--wait", "--json"), code=1)["error"]["code"] == "cancelled"
    assert "No task `nope`" in reach.run("task", "nope").stderr


def test_dead_letters_are_listed_replayed_and_purged(reach, worker, tmp_path):
    first, second = (parsed(reach.run("call", "post.fragile", "--json"), 1)["task_id"] for _ in range(2))
    assert [d["task_id"] for d in parsed(reach.run("dead", "list", "post.fragile", "--json"))] == [
        first,
        second,
    ]
    assert reach.run("dead", "purge").returncode == 2
    (tmp_path / "mended").touch()
    (replay,) = parsed(reach.run("dead", "replay", second, "--json"))
    assert parsed(reach.run("task", replay["new_task_id"], "--wait", "--json"))["result"] == "fine"
    assert reach.run("dead", "purge", "--all", "--capability", "post.fragile").stdout == f"{first} purged\n"
    assert reach.run("dead", "show", first).returncode == 1


def test_a_dead_letter_shows_its_key_and_params_and_its_replay_is_told_once_more(reach, worker):
    dead = parsed(reach.run("call", "post.lose", "zip=一", "--key", "order-7", "--json"), 1)["task_id"]
    reach.run("call", "post.fragile")
    header, row = reach.run("dead", "list", "--capability", "post.lose").stdout.splitlines()
    assert (header.split()[2], row.split()[:3]) == ("KEY", [dead, "post.lose", "order-7"])
    (letter,) = parsed(reach.run("dead", "show", dead))
    assert (letter["idempotency_key"], letter["params"]) == ("order-7", {"zip": "一"})

    first = reach.run("dead", "replay", dead)
    (new,) = first.stdout.split()
    assert (first.returncode, first.stderr) == (0, f"{dead} replayed as {new}\n")
    again = reach.run("dead", "replay", dead)
    assert (again.returncode, again.stdout) == (0, first.stdout)
    assert again.stderr == f"{dead} was already replayed as {new}\n"
    outcomes = parsed(reach.run("dead", "replay", dead, "never", "--json"), 1)
    assert [(each["outcome"], each["new_task_id"]) for each in outcomes] == [
        ("already_replayed", new),
        ("not_found", None),
    ]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["replay"], "Say which"),
        (["replay", "a", "--all"], "not both"),
        (["list", "a", "--capability", "b"], "not both"),
    ],
)
def test_dead_says_whether_too_little_or_too_much_was_given(offline_reach, arguments, hint):
    done = offline_reach.run("dead", *arguments)
    assert (done.returncode, hint in done.stderr, "both" in done.stderr) == (2, True, "both" in hint)


def test_every_line_of_a_task_names_it_and_none_has_a_password(reach, worker):
    reply = parsed(reach.run("call", "post.fragile", "--json"), code=1)
    worker.wait_for("task ended")
    lines = [json.loads(line) for line in worker.output.splitlines()][2:]
    assert [line["event"] for line in lines] == [
        "from the context",
        "from structlog",
        "from stdlib at redis://:***@db/0",
        "handler raised",
        "task ended",
    ]
    ids = {name: reply[name] for name in ("trace_id", "task_id", "capability")} | {"attempt": 1}
    assert all(line.items() >= ids.items() for line in lines)
    assert "ValueError" in lines[3]["exception"]
    assert "s3cret" not in worker.output + json.dumps(reply)


@pytest.mark.parametrize("command", [["call", "x"], ["queues"], ["worker", "workers.text"]])
def test_a_broker_that_is_down_is_exit_3_with_the_fix(offline_reach, closed_url, command):
    done = offline_reach.run(*command, "--url", closed_url.replace(":guest@", ":s3cret@"))
    assert (done.returncode, "reach broker up" in done.stderr, "s3cret" in done.stderr) == (3, True, False)


@pytest.mark.parametrize(
    ("change", "hint"),
    [
        (lambda url: url.replace(":guest@", ":s3cret@"), "refused the user"),
        (lambda url: url + "nowhere", "vhost"),
        (lambda url: url.replace(":guest@", ":s3cret/x@"), "percent-encoded"),
        (lambda url: url.replace("amqp:", "ampq:"), "amqp://"),
    ],
)
def test_a_wrong_url_is_exit_2(reach, where, change, hint):
    done = reach.run("queues", "--url", change(where["url"]))
    assert (done.returncode, hint in done.stderr, "s3cret" in done.stderr) == (2, True, False), done.stderr


@pytest.mark.parametrize(
    ("target", "source", "hint"),
    [
        ("missing", "", "no module `missing`"),
        ("missing.py", "", "no file `missing.py`"),
        ("mine", "\nimport not_installed", "mine.py, line 2"),
        ("mine.py", "def (", "SyntaxError"),
        ("mine.py", "x = 1", "has no agent"),
        ("mine:agnet", AGENT, "Did you mean `agent`?"),
    ],
    ids=range(6),
)
def test_a_target_that_does_not_load_is_exit_2_with_the_cause(offline_reach, tmp_path, target, source, hint):
    (tmp_path / "mine.py").write_text(source)
    done = offline_reach.run("worker", target)
    assert (done.returncode, hint in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


def test_version_needs_no_broker(offline_reach):
    done = offline_reach.run("--version")
    assert (done.returncode, done.stdout) == (0, f"reach-mq {version('reach-mq')}\n")


@pytest.mark.parametrize(
    ("command", "facts"),
    [
        (["weight"], ["relative", "unset counts as 100"]),
        (["worker"], ["relative", "unset counts as 100", "Default: one"]),
        (["tasks"], ["created longer ago"]),
        (["submit"], ["with this routing key."]),
        (["dead", "replay"], ["--capability narrows it."]),
    ],
)
def test_the_help_gives_what_cannot_be_guessed(command, facts):
    said = " ".join(CliRunner().invoke(app, [*command, "--help"]).output.split())
    assert [fact for fact in facts if fact not in said] == []


def commands(group):
    for command in getattr(group, "commands", {}).values():
        yield command
        yield from commands(command)


def test_every_command_has_a_whole_summary_and_explains_each_argument_and_option():
    for command in commands(typer.main.get_command(app)):
        assert not command.get_short_help_str(60).endswith("..."), command.name
        assert [param.name for param in command.params if not param.help] == [], command.name
        assert hasattr(command, "commands") or "url" in [param.name for param in command.params]
