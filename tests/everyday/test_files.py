"""Files in params and results, in memory and on a folder."""

import base64
import contextvars
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from pydantic import BaseModel

from reach_mq import Agent, Client, ConfigError, Context, File, ReachError, Status, SyncContext
from reach_mq.files import content
from reach_mq.files.reference import MAX_INLINE
from reach_mq.testing import fake_context
from tests.support import eventually
from tests.support.gateway import gateway, problem

pytestmark = pytest.mark.in_memory
SMALL, LARGE = os.urandom(MAX_INLINE), os.urandom(2**20 + 1)
both_sizes = pytest.mark.parametrize("data", [b"", SMALL, LARGE], ids=["empty", "small", "large"])


class Bundle(BaseModel):
    files: list[File | str]


def sha(data):
    return hashlib.sha256(data).hexdigest()


def stored(home):
    return sorted(path.name for path in home.glob("files/*/*/*"))


def papers():
    agent = Agent("papers", calls=["*"])
    agent.runs = []

    @agent.capability("reverse")
    def reverse(doc: File) -> File:
        agent.runs.append(doc)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, doc.name or "unnamed")).write_bytes(doc.read_sync()[::-1])
            return File.from_path(path)

    @agent.capability("sizes")
    async def sizes(bundle: Bundle) -> list:
        return [len(await each.read()) if isinstance(each, File) else each for each in bundle.files]

    @agent.capability("relay")
    async def relay(doc: File, ctx: Context):
        own = File.from_bytes(await doc.read() + b"!")
        replies = [await ctx.call("reverse", {"doc": each}) for each in (doc, own)]
        if ctx.attempt == 1:
            raise ConnectionError
        return {"typed": replies[0].unwrap(File), "as it came": replies[1].result}

    @agent.capability("pages")
    def pages(doc: File) -> Iterator[File]:
        yield File.from_bytes(doc.read_sync() + b"1")

    @agent.capability("preview")
    def preview(doc: File, ctx: SyncContext) -> None:
        ctx.emit({"page": File.from_bytes(doc.read_sync() + b"2")})

    @agent.capability("quote")
    async def quote(text: str) -> str:
        return text

    return agent


@pytest.fixture
async def agent(fleet):
    return await fleet.start(papers())


@both_sizes
async def test_a_file_goes_there_and_back_and_only_a_large_one_is_stored(
    fleet, agent, data, tmp_path, reach_home
):
    (tmp_path / "报告 1.pdf").write_bytes(data)
    sent = File.from_path(tmp_path / "报告 1.pdf")
    back = (await fleet.client.call("reverse", {"doc": sent})).unwrap(File)
    assert agent.runs == [sent]
    assert (back.name, back.size, back.content_type) == ("报告 1.pdf", len(data), "application/pdf")
    await back.save(tmp_path / "back")
    assert await back.read() == back.read_sync() == (tmp_path / "back").read_bytes() == data[::-1]
    assert stored(reach_home) == (sorted([sha(data), sha(data[::-1])]) if data is LARGE else [])


@both_sizes
async def test_equal_content_gives_equal_params_and_childrens_keys(fleet, agent, data):
    for replayed in (False, True):
        reply = await fleet.client.call("relay", {"doc": File.from_bytes(data)}, idempotency_key="k")
        assert (reply.replayed, reply.attempts, len(agent.runs)) == (replayed, 2, 2)
    files = reply.unwrap(dict[str, File])
    assert [await file.read() for file in files.values()] == [data[::-1], b"!" + data[::-1]]
    other = await fleet.client.call("relay", {"doc": File.from_bytes(data + b"?")}, idempotency_key="k")
    assert other.error.code == "idempotency_conflict"


@both_sizes
async def test_chunks_carry_files(fleet, agent, data):
    params = {"doc": File.from_bytes(data)}
    (page,) = [chunk async for chunk in fleet.client.stream("pages", params)]
    (preview,) = [chunk["page"] async for chunk in fleet.client.stream("preview", params)]
    assert [await fleet.client.file(each).read() for each in (page, preview)] == [data + b"1", data + b"2"]


async def test_small_files_that_together_overflow_a_message_go_to_the_storage(fleet, agent, reach_home):
    files = [File.from_bytes(n.to_bytes(2) * (MAX_INLINE // 2)) for n in range(100)]
    assert (await fleet.client.call("sizes", Bundle(files=[*files, "text"]))).result == [MAX_INLINE] * 100 + [
        "text"
    ]
    assert 0 < len(stored(reach_home)) < 10


async def test_more_files_than_are_held_open_are_still_sent(fleet, agent, tmp_path):
    (tmp_path / "doc").write_bytes(SMALL + b"!")
    files = [File.from_path(tmp_path / "doc") for _ in range(2 * content.MAX_HELD_OPEN)]
    assert len(content._held_open) == content.MAX_HELD_OPEN
    assert (await fleet.client.call("sizes", {"files": files})).result == [MAX_INLINE + 1] * len(files)


def reference(**fields):
    return {"kind": "reach.file", "digest": sha(LARGE), "size": len(LARGE), **fields}


@pytest.mark.parametrize(
    ("forged", "code"),
    [
        ("SECRET", "invalid_params"),
        (reference(digest="SECRET"), "invalid_params"),
        (reference(digest="../../../../secret.txt"), "invalid_params"),
        (reference(digest=sha(LARGE) + "\n"), "invalid_params"),
        ({"kind": "reach.file", "path": "SECRET", "url": "file://SECRET"}, "invalid_params"),
        ({"kind": "reach.file", "unsent": "0" * 32}, "invalid_params"),
        (reference(name="../up.txt"), "invalid_params"),
        (reference(name=".."), "invalid_params"),
        (reference(content_type="text/plain\r\nX: y"), "invalid_params"),
        (reference(data=base64.b64encode(b"other").decode()), "invalid_params"),
        ({"kind": "reach.file", "data": "not base64"}, "invalid_params"),
        (reference(digest=sha(b"private"), size=7, path="SECRET"), "file_gone"),
    ],
)
async def test_a_forged_reference_reads_nothing(fleet, agent, forged, code, reach_home):
    (reach_home / "secret.txt").write_text("private")
    await fleet.client.call("sizes", {"files": [File.from_bytes(LARGE)]})
    params = json.loads(json.dumps({"doc": forged}).replace("SECRET", str(reach_home / "secret.txt")))
    assert (await fleet.client.call("reverse", params)).error.code == code
    await fleet.publish("reverse", task_id="raw", params=params, requires=["files"])
    record = await eventually(lambda: fleet.workers[agent].store.record("raw"))
    assert (record.reply.status, record.reply.error.code, agent.runs) == (Status.REJECTED, code, [])


@pytest.mark.parametrize("damage", ["other size", "other content"])
async def test_content_that_does_not_match_its_reference_is_not_saved(
    fleet, agent, damage, reach_home, tmp_path
):
    await fleet.client.call("sizes", {"files": [File.from_bytes(LARGE)]})
    if damage == "other content":
        next(reach_home.glob("files/*/*/*")).write_bytes(LARGE[::-1])
    (folder := tmp_path / "out").mkdir()
    (folder / "doc").write_text("earlier")
    with pytest.raises(ReachError, match="does not match"):
        await fleet.client.file(reference(size=5) if damage == "other size" else reference()).save(
            folder / "doc"
        )
    assert [path.read_text() for path in folder.iterdir()] == ["earlier"]


async def test_a_file_over_the_limit_is_refused_unread(where, tmp_path):
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(2**40)
    async with Client(**where) as client:
        reply = await client.call("reverse", {"doc": File.from_path(tmp_path / "huge")}, timeout=10)
    assert reply.error.code == "too_large" and "2,147,483,648 bytes" in reply.error.message


async def test_a_file_that_changes_before_it_is_sent_is_refused(fleet, agent, tmp_path, reach_home):
    (tmp_path / "doc").write_bytes(LARGE)
    file = File.from_path(tmp_path / "doc")
    (tmp_path / "doc").write_bytes(LARGE + b"more")
    with pytest.raises(ConfigError, match="has changed"):
        await fleet.client.call("reverse", {"doc": file})
    assert stored(reach_home) == []


async def test_content_goes_after_its_last_use_and_its_task_is_then_refused(fleet, monkeypatch, reach_home):
    monkeypatch.setenv("REACH_FILES_TTL", "4")
    agent = await fleet.start(papers())
    await fleet.pause("reverse")
    task = await fleet.client.submit("reverse", {"doc": File.from_bytes(LARGE)})
    (path,) = reach_home.glob("files/*/*/*")
    (foreign := path.with_name("notes.txt")).write_text("not ours")
    for each in (path, foreign):
        os.utime(each, (0, 0))
    await eventually(lambda: stored(reach_home) == ["notes.txt"])
    await fleet.resume("reverse")
    assert ((await task.result()).error.code, agent.runs) == ("file_gone", [])
    with pytest.raises(ReachError, match="Send the file again"):
        await fleet.client.file(reference()).read()


async def test_every_use_renews_it(fleet, agent, reach_home):
    await fleet.client.call("sizes", {"files": [File.from_bytes(LARGE)]})
    (path,) = reach_home.glob("files/*/*/*")
    for use in (
        lambda: fleet.client.submit("reverse", {"doc": File.from_bytes(LARGE)}, delay=3600),
        lambda: fleet.client.submit("reverse", {"doc": reference()}, delay=3600),
        fleet.client.file(reference()).read,
    ):
        os.utime(path, (0, 0))
        await use()
        fleet.fabric.storage.prune()
        assert path.exists()


async def test_a_result_waits_for_a_storage_that_is_away_and_the_handler_runs_once(fleet, agent, monkeypatch):
    failures = iter([OSError(28, "No space left on device")] * 2)
    sync = os.fsync

    def full_at_first(descriptor):
        if len(agent.runs) and (error := next(failures, None)):
            raise error
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", full_at_first)
    reply = await fleet.client.call("reverse", {"doc": File.from_bytes(LARGE)})
    assert (await reply.unwrap(File).read(), reply.attempts, next(failures, None)) == (LARGE[::-1], 1, None)


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"REACH_URL": "amqp://broker.invalid/"}, "Set REACH_FILES_URL"),
        ({"REACH_FILES_URL": "ftp://host/files"}, "must be a folder's path, or"),
        ({"REACH_FILES_URL": "files"}, "needs a whole path"),
    ],
)
def test_a_wrong_place_for_files_is_named(monkeypatch, env, said):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=said):
        Bundle(files=[reference()]).files[0].read_sync()


async def test_wrong_uses_say_what_is_right(fleet, agent, tmp_path):
    with pytest.raises(ConfigError, match="not a regular file"):
        File.from_path(tmp_path)
    with pytest.raises(ConfigError, match="Encode text first"):
        File.from_bytes("text")
    with pytest.raises(ConfigError, match="plain name"):
        File.from_bytes(b"", "a/b.txt")
    assert "needs a name" in (await fleet.client.call("reverse", File.from_bytes(b""))).error.message
    assert "`File.from_path(path)`" in (await fleet.client.call("reverse", {"doc": "a.pdf"})).error.message
    with pytest.raises(ConfigError, match="from_path"):
        File("a.txt")
    with pytest.raises(FileNotFoundError, match=r"nowhere/a\.txt"):
        File.from_bytes(b"").save_sync(tmp_path / "nowhere/a.txt")
    dumped = contextvars.Context().run(lambda: Bundle(files=[File.from_bytes(LARGE)]).model_dump(mode="json"))
    assert "pass the `File` itself" in (await fleet.client.call("sizes", dumped)).error.message


async def test_a_fake_contexts_stubs_take_and_give_files_without_the_real_storage(reach_home):
    def grow(doc: File) -> File:
        return File.from_bytes(doc.read_sync() + b"!")

    reply = await fake_context(stubs={"grow": grow}).call("grow", {"doc": File.from_bytes(LARGE)})
    assert (await reply.unwrap(File).read(), stored(reach_home)) == (LARGE + b"!", [])


class TestOverHttp:
    @both_sizes
    async def test_a_client_needs_no_storage_of_its_own(self, agent, where, data, monkeypatch):
        async with gateway(where, api_token="token") as served:
            monkeypatch.setenv("REACH_API_TOKEN", "token")
            monkeypatch.setenv("REACH_FILES_URL", "/nowhere")
            async with Client(served.url) as client:
                task = await client.submit("reverse", {"doc": File.from_bytes(data, "a.txt")})
                replies = [await task.result(), await client.call("reverse", {"doc": File.from_bytes(data)})]
            assert [await reply.unwrap(File).read() for reply in replies] == [data[::-1]] * 2

    async def test_an_upload_gives_a_reference_and_a_download_is_never_a_page(self, agent, where):
        async with gateway(where) as served:
            page = b"<script>alert(1)</script>"
            doc = (await served.http.post("/v1/files?name=a.html", content=page)).json()
            assert doc == reference(digest=sha(page), size=len(page), name="a.html", content_type="text/html")
            inline = {"kind": "reach.file", "data": base64.b64encode(LARGE).decode()}
            order = {"capability": "sizes", "params": {"files": [doc, inline]}}
            assert (await served.http.post("/v1/tasks?wait=30", json=order)).json()["result"] == [
                25,
                len(LARGE),
            ]
            got = await served.http.get(f"/v1/files/{doc['digest']}")
            assert (got.content, got.headers["content-type"]) == (page, "application/octet-stream")

    async def test_what_is_wrong_is_refused_and_leaves_nothing(self, where, reach_home):
        async def too_much():
            yield LARGE

        async with gateway(where, api_token="token", max_file_bytes=2**20) as served:
            post, get = served.http.post, served.http.get
            assert problem(await post("/v1/files", content=LARGE)) == (413, "too_large")
            assert problem(await post("/v1/files", content=too_much())) == (413, "too_large")
            assert problem(await post("/v1/files", files={"doc": b"x"})) == (415, "unsupported_media_type")
            assert problem(await post("/v1/files?name=../a", content=b"x")) == (422, "invalid_config")
            assert problem(await post("/v1/files", headers={"Authorization": ""})) == (401, "unauthorized")
            assert problem(await get(f"/v1/files/{sha(b'')}")) == (410, "file_gone")
            assert problem(await get("/v1/files/store.db")) == (422, "invalid_config")
        assert stored(reach_home) == []


@pytest.mark.on_broker
async def test_the_command_line_takes_a_path_only_where_the_schema_says_file(fleet, agent, tmp_path):
    (tmp_path / "my doc.txt").write_bytes(LARGE)
    await fleet.reach("call", "reverse", "doc=@my doc.txt", "--save", ".")
    renamed = tmp_path / f"my doc-{sha(LARGE[::-1])[:12]}.txt"
    assert ((tmp_path / "my doc.txt").read_bytes(), renamed.read_bytes()) == (LARGE, LARGE[::-1])

    task_id = (await fleet.reach("submit", "reverse", "doc=@my doc.txt")).stdout.strip()
    await fleet.reach("task", task_id, "--wait", "--save", "later")
    assert (tmp_path / "later/my doc.txt").read_bytes() == LARGE[::-1]

    listed = await fleet.reach("call", "sizes", 'files=["@my doc.txt", "text"]')
    assert json.loads(listed.stdout) == [len(LARGE), "text"]
    assert (
        "Cannot read nope.pdf" in (await fleet.reach("call", "reverse", "doc=@nope.pdf", exit_code=2)).stderr
    )
    assert (await fleet.reach("call", "quote", "text=@my doc.txt")).stdout == "@my doc.txt\n"


async def test_files_that_only_a_generator_holds_are_sent(fleet, agent):
    async def lazily():
        return map(File.from_bytes, [LARGE])

    (giver := Agent("giver")).capability("give")(lazily)
    await fleet.start(giver)
    assert (await fleet.client.call("sizes", {"files": await lazily()})).result == [len(LARGE)]
    assert await (await fleet.client.call("give")).unwrap(list[File])[0].read() == LARGE


async def test_a_childs_timeout_holds_while_the_storage_is_away(fleet, agent, monkeypatch):
    async def parent(ctx: Context):
        return (await ctx.call("reverse", {"doc": File.from_bytes(LARGE)}, timeout=0.2)).error.code

    def full(_):
        raise OSError(28, "No space left on device")

    (caller := Agent("caller", calls=["*"])).capability("parent")(parent)
    await fleet.start(caller)
    monkeypatch.setattr(os, "fsync", full)
    assert (await fleet.client.call("parent", timeout=20)).result == "unavailable"
