"""Agents of Pydantic AI in durable handlers, against a stand-in that speaks OpenAI's chat API."""

import ast
import asyncio
import json
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import openai
import pydantic_ai
import pytest
from pydantic_ai import ApprovalRequired, ModelRetry, RunContext, UsageLimits
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import ModelAuthenticationError
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from reach_mq import Agent, Budget, Client, Context, Status, Worker
from reach_mq.admin import overview, settling
from reach_mq.pydantic_ai import Capabilities, Durable, step_key
from tests.support import eventually
from tests.support.chat_model import ScriptedModel, event
from tests.support.durable_shop import suspended
from tests.support.processes import ROOT
from tests.support.stand_in import Answer

LOOK_UP, REFUND = ("look_up", {"order": "A1"}), ("refund", {"amount": 250})


def model_at(stand_in):
    client = openai.AsyncOpenAI(base_url=f"{stand_in.url}/v1", api_key="k3y", max_retries=0)
    return OpenAIChatModel("tiny", provider=OpenAIProvider(openai_client=client))


def refusal(status, code, **headers):
    body = {"error": {"message": "QUOTED", "type": code, "code": code}}
    return Answer(status, body, {"Content-Type": "application/json", **headers})


@pytest.fixture
def desk(namespace, travel):
    """`async with desk(*turns) as site` serves `chat`, which runs `site.bot` unless a `handler` is given."""

    @asynccontextmanager
    async def running(*turns, handler=None, durable=None, capability=None, beside=(), **options):
        with ScriptedModel(*turns) as model:
            capabilities = [*beside, Durable(**durable or {})]
            bot = pydantic_ai.Agent(model_at(model), name="support", capabilities=capabilities, **options)
            site = SimpleNamespace(model=model, bot=bot, did=[], runs=0)

            @bot.tool_plain
            def look_up(order: str) -> dict:
                site.did.append(order)
                return {"paid": 250}

            @bot.tool_plain(requires_approval=True)
            async def refund(amount: int) -> str:
                site.did.append(amount)
                return "refunded"

            agent = Agent("desk", calls=["trip.*"])

            @agent.capability("chat", **{"durable": True, "backoff": 0} | (capability or {}))
            async def chat(ctx: Context, text: str = "Help."):
                site.runs += 1
                return await handler(site, ctx) if handler else (await bot.run(text)).output

            url = f"memory://{namespace}"
            async with Worker(agent, travel.agent, url=url, grace=0), Client(url) as site.client:
                site.fabric = site.client._backend.fabric
                yield site

    return running


async def approval_of(task):
    [wait] = await eventually(task.waits)
    await suspended(task)
    return wait


async def test_requests_and_tool_calls_are_steps_and_an_approval_is_a_wait(desk):
    budget = Budget("model", tokens="100000/min")
    async with desk(
        ("Let me look.", LOOK_UP), ("", REFUND), ("It is done.",), durable={"budget": budget}
    ) as site:
        task = await site.client.submit("chat", {"text": "A SECRET PROMPT"})
        wait = await approval_of(task)
        assert (wait.name, wait.question) == (
            "approval/refund/support/2/call_2_0",
            'Allow `refund` with {"amount":250}?',
        )
        assert site.did == ["A1"]
        await task.signal(wait.name, {"ok": True})
        reply = await task.result()
        chunks = [update.data async for update in task.updates() if update.kind == "chunk"]
        steps = (await overview.task(site.fabric, task.id)).steps
        journal = await (await site.fabric.store()).journal(task.id, "outputs")
    assert (reply.unwrap(), site.runs, site.model.turns, site.did) == (
        "It is done.",
        2,
        [1, 2, 3],
        ["A1", 250],
    )
    assert chunks == ["Let ", "me ", "look.", "\n\nIt ", "is ", "done."]
    assert reply.usage == {"model": {"requests": 3, "tokens": 300, "input_tokens": 270, "output_tokens": 30}}
    assert sorted(step.name for step in steps) == [
        "support/1/look_up/call_1_0",
        "support/1/model",
        "support/2/model",
        "support/2/refund/call_2_0",
        "support/3/model",
    ]
    assert b"SECRET" not in b"".join(journal.values())


async def test_a_refusal_and_a_timeout_are_told_to_the_model(desk):
    async with desk(("", REFUND), ("Sorry.",)) as site:
        task = await site.client.submit("chat")
        await task.signal((await approval_of(task)).name, {"ok": False, "reason": "Too late."})
        assert ((await task.result()).unwrap(), site.model.told(), site.did) == ("Sorry.", ["Too late."], [])
    async with desk(("", REFUND), ("Sorry.",), durable={"approval_timeout": 0.05}) as site:
        assert (await site.client.call("chat")).ok
        assert (site.model.told(), site.did) == (["Nobody approved this call in time."], [])


async def test_a_tool_may_ask_for_approval_or_another_try_itself(desk):
    tries = []

    def wire(ctx: RunContext, amount: int) -> str:
        tries.append((amount, ctx.tool_call_approved))
        if amount < 0:
            raise ModelRetry("Give a positive amount.")
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return "wired"

    async with desk(
        ("", ("wire", {"amount": -1})), ("", ("wire", {"amount": 5})), ("Done.",), tools=[wire]
    ) as site:
        task = await site.client.submit("chat")
        await task.signal((await approval_of(task)).name, {"ok": True})
        assert (await task.result()).ok
    assert (tries, site.model.turns) == ([(-1, False), (5, False), (5, True)], [1, 2, 3])


async def test_a_capability_is_a_child_that_may_fail_wait_or_need_approval(desk, travel):
    book = ("trip_book", {"to": '{"city": "Oslo"}'})
    turns = [
        ("", ("trip_book", {"to": {"city": "Atlantis"}}), ("trip_refund", {})),
        ("", ("trip_greet", {"text": "you"}), book),
    ]
    async with desk(*turns, ("Done.",), toolsets=[Capabilities("trip.*", approve="trip.greet")]) as site:
        task = await site.client.submit("chat")
        for _ in range(2):
            wait = await approval_of(task)
            await site.client.task(wait.task_id).signal(wait.name, {"ok": True})
        assert (await task.result()).unwrap() == "Done."
        steps = (await overview.task(site.fabric, task.id)).steps
    failed, _, greeting, ticket = site.model.told()
    assert ("NO_SUCH_CITY" in failed, greeting, json.loads(ticket)["code"]) == (True, "Hello, you!", "SK1")
    assert (len(travel.did), site.runs, {step.name.rpartition("/")[2] for step in steps}) == (4, 3, {"model"})


async def test_a_misspelt_approve_lets_nothing_run(desk, travel):
    async with desk(
        ("", ("trip_greet", {"text": "you"})), toolsets=[Capabilities("trip.*", approve="trip.gret")]
    ) as site:
        reply = await site.client.call("chat")
    assert ("Did you mean `trip.greet`?" in reply.error.message, site.model.turns) == (True, [])


async def test_a_rate_limit_pauses_the_budget_and_only_its_own_request_is_repeated(desk):
    async with desk(("", LOOK_UP), ("Done.",), durable={"budget": Budget("model", tokens="500/s")}) as site:
        site.model.trouble[2] = [
            refusal(429, "rate_limit_exceeded", **{"Retry-After": "1"}),
            Answer(503),
            Answer(None),
        ]
        reply = await site.client.call("chat")
    assert (reply.unwrap(), site.model.turns, site.did) == ("Done.", [1, 2, 2, 2, 2], ["A1"])
    # Two answers, and the estimate of the request that broke off, which the limit has capped.
    assert reply.usage["model"]["tokens"] == 700
    assert site.model.requests[2].at - site.model.requests[1].at >= 1


@pytest.mark.parametrize("answer", [refusal(401, "invalid_api_key"), refusal(429, "insufficient_quota")])
async def test_what_no_wait_mends_is_not_retried(desk, answer):
    async with desk(("Done.",)) as site:
        site.model.trouble[1] = [answer]
        reply = await site.client.call("chat")
    assert (reply.error.code, site.model.turns) == ("handler_error", [1])


async def test_the_words_of_a_stream_that_broke_off_are_taken_back(desk):
    async with desk(("Look.", LOOK_UP), ("It is done.",)) as site:
        broken = (
            event(content="It was ") + b'data: {"error": {"message": "Oops", "type": "server_error"}}\n\n'
        )
        site.model.trouble[2] = [Answer(body=broken, headers={"Content-Type": "text/event-stream"})]
        chunks, rewinds = [], []

        def rewind(standing):
            rewinds.append(chunks[standing:])
            del chunks[standing:]

        async for chunk in site.client.stream("chat", on_rewind=rewind):
            chunks.append(chunk)
    assert ("".join(chunks), rewinds) == ("Look.\n\nIt is done.", [["\n\nIt was "]])


async def test_a_model_s_error_that_the_handler_went_on_from_keeps_its_class(desk):
    async def handler(site, ctx):
        try:
            await site.bot.run("Help.")
        except ModelAuthenticationError as error:
            return [error.status_code, error.model_name, await ctx.wait("go")]

    async with desk(("Done.",), handler=handler) as site:
        site.model.trouble[1] = [refusal(401, "invalid_api_key")]
        task = await suspended(await site.client.submit("chat"))
        assert b"QUOTED" not in b"".join(
            (await (await site.fabric.store()).journal(task.id, "outputs")).values()
        )
        await task.signal("go", "on")
        assert ((await task.result()).unwrap(), site.model.turns) == ([401, "tiny", "on"], [1])


async def test_a_fallback_is_not_asked_twice(desk):
    with ScriptedModel(("", REFUND), ("Spare.",)) as spare:
        second = model_at(spare)
        options = {"beside": [ModelFallback(second)], "durable": {"models": {"spare": second}}}
        async with desk(("",), ("First.",), **options) as site:
            site.model.trouble[1] = [Answer(503)]
            task = await site.client.submit("chat")
            await task.signal((await approval_of(task)).name, {"ok": True})
            assert ((await task.result()).unwrap(), site.model.turns, spare.turns) == ("First.", [1, 2], [1])


async def test_an_unrepeatable_tool_stops_the_agent_until_it_is_settled(desk):
    def charge() -> str:
        raise ConnectionError("cut off")

    tool = pydantic_ai.Tool(charge, metadata={"reach": {"repeatable": False}})
    async with desk(("", ("charge", {})), ("Paid.",), tools=[tool]) as site:
        reply = await site.client.call("chat")
        assert (reply.error.code, site.model.turns) == ("outcome_unknown", [1])
        settled = await settling.settle(
            site.fabric, reply.task_id, happened=True, result="charged", step=None
        )
        assert (await site.client.task(settled.new_task_id).result()).unwrap() == "Paid."
    assert (site.model.turns, site.model.told()) == ([1, 2], ["charged"])


async def test_runs_in_a_row_in_a_step_and_side_by_side_keep_their_own_answers(desk):
    def echo(messages, _):
        asked.append(prompt := messages[0].parts[-1].content)
        return ModelResponse([TextPart(prompt.upper())])

    asked, bot = [], pydantic_ai.Agent(FunctionModel(echo), name="echo", capabilities=[Durable(stream=False)])

    async def say(text, **options):
        return (await bot.run(text, **options)).output

    async def handler(site, ctx):
        said = [await ctx.step("inner", say, "a"), await say("b"), await say("c")]
        order = "de" if site.runs == 1 else "ed"
        said += sorted(
            zip(
                order,
                await asyncio.gather(*(say(each, metadata={"step": each}) for each in order)),
                strict=True,
            )
        )
        await ctx.wait("go")
        return said

    async with desk(handler=handler) as site:
        task = await suspended(await site.client.submit("chat"))
        await task.signal("go")
        assert (await task.result()).unwrap() == ["A", "B", "C", ["d", "D"], ["e", "E"]]
    assert sorted(asked) == list("abcde")

    async with desk(handler=lambda *_: asyncio.gather(say("f"), say("g"))) as site:
        assert "each run needs a name" in (await site.client.call("chat")).error.message


async def test_a_long_run_with_odd_ids_has_a_journal_that_grows_only_with_its_outputs(desk):
    def loop(messages, _):
        turn = len(messages) // 2
        call = ToolCallPart("note", {}, tool_call_id="same\n" + "x" * 1000)
        return ModelResponse([call if turn < 60 else TextPart("Done.")])

    notes = []
    bot = pydantic_ai.Agent(FunctionModel(loop), name="loop", capabilities=[Durable(stream=False)])
    bot.tool_plain(name="note")(lambda: notes.append(1))

    async def handler(site, ctx):
        output = (await bot.run("word " * 200_000, usage_limits=UsageLimits(request_limit=None))).output
        return output + await ctx.wait("go")

    async with desk(handler=handler) as site:
        task = await suspended(await site.client.submit("chat"))
        await task.signal("go", "!")
        assert ((await task.result()).unwrap(), len(notes)) == ("Done.!", 60)
        journal = await (await site.fabric.store()).journal(task.id, "outputs")
    assert sum(map(len, journal.values())) < 200_000


async def test_a_cancel_stops_the_model_s_stream(desk):
    held = threading.Event()
    async with desk(("One two", LOOK_UP)) as site:
        site.model.after_word = lambda *_: held.wait(30)
        task = await site.client.submit("chat")
        await anext(task.updates())
        assert await task.cancel() is Status.CANCELLED
    held.set()
    assert site.did == []


async def test_the_user_s_own_event_handler_sees_each_event_once(desk):
    seen = []

    async def listen(_, events):
        seen.extend([event.event_kind async for event in events])

    async with desk(
        ("Hi", LOOK_UP), ("", REFUND), ("Done.",), durable={"event_stream_handler": listen}
    ) as site:
        task = await site.client.submit("chat")
        await task.signal((await approval_of(task)).name, {"ok": True})
        assert (await task.result()).chunks == 2
    assert (seen.count("function_tool_result"), seen.count("part_start")) == (2, 4)


async def test_outside_a_handler_the_agent_is_as_it_was_and_a_wrong_handler_is_named(desk, namespace):
    async with desk(("Hello.",), capability={"durable": False}) as site:
        assert (await site.bot.run("Help.")).output == "Hello."
        assert not site.model.requests[0].body["stream"]
        assert "Set `durable=True` on `chat`" in (await site.client.call("chat")).error.message
        blocking = Agent("blocking")
        blocking.capability("blocking", durable=True)(lambda: site.bot.run_sync("Help.").output)
        async with Worker(blocking, url=f"memory://{namespace}", grace=0):
            assert "needs an `async def` handler" in (await site.client.call("blocking")).error.message


async def test_a_long_text_hides_no_argument_and_an_unfit_call_is_not_asked_about(desk):
    unfit, long = ("trip_greet", {"times": "lots"}), ("trip_greet", {"text": "x" * 20_000, "times": 0})
    async with desk(
        ("", unfit), ("", long), ("Done.",), toolsets=[Capabilities("trip.greet", approve="*")]
    ) as site:
        wait = await approval_of(await site.client.submit("chat"))
    assert wait.question.endswith('… and 19,000 more characters","times":0}?')
    assert "invalid_params" in site.model.told()[0]


async def test_each_call_has_a_key_of_its_own_that_a_retry_keeps(desk):
    def same_id(messages, _):
        return ModelResponse([ToolCallPart("pay", {}, "call_0") if len(messages) < 5 else TextPart("Done.")])

    keys, bot = (
        [],
        pydantic_ai.Agent(FunctionModel(same_id), name="payer", capabilities=[Durable(stream=False)]),
    )

    @bot.tool_plain
    def pay() -> None:
        keys.append(step_key())
        if len(keys) == 1:
            raise ConnectionError

    async def handler(*_):
        return (await bot.run("Pay.")).output

    async with desk(handler=handler) as site:
        assert (await site.client.call("chat")).ok
    assert keys[0] == keys[1] != keys[2]


UNREPEATABLE = {"reach": {"repeatable": False}}


async def test_a_failure_beside_an_unrepeatable_tool_does_not_cut_it_off(desk):
    did = []

    async def pay() -> None:
        await asyncio.sleep(0.05)  # It is still at work when a tool beside it would fail.
        did.append("paid")

    async def flaky() -> None:
        did.append("looked")
        if did.count("looked") == 1:
            raise ConnectionError

    tools = [pydantic_ai.Tool(pay, metadata=UNREPEATABLE), flaky]
    async with desk(("", ("pay", {}), ("flaky", {})), ("Done.",), tools=tools) as site:
        assert ((await site.client.call("chat")).unwrap(), did) == ("Done.", ["paid", "looked", "looked"])


@pytest.mark.parametrize(("of_tool", "of_agent"), [(5, None), (None, 5)])
async def test_an_unrepeatable_tool_with_a_timeout_is_refused_before_its_effect(desk, of_tool, of_agent):
    tool = pydantic_ai.Tool(
        lambda: site.did.append("paid"), name="pay", timeout=of_tool, metadata=UNREPEATABLE
    )
    async with desk(("", ("pay", {})), tools=[tool], tool_timeout=of_agent) as site:
        assert ("put the time limit inside" in (await site.client.call("chat")).error.message, site.did) == (
            True,
            [],
        )


def test_no_private_name_of_pydantic_ai_is_used():
    trees = [ast.parse(file.read_bytes()) for file in ROOT.glob("reach_mq/pydantic_ai/*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = [
        f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]
    assert [name for name in imported if name.startswith("pydantic_ai") and "._" in name] == []
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    theirs = {*dir(Durable.__base__), *dir(Capabilities.__base__), *vars(Durable())} - {"_events"}
    assert {name for name in used & theirs if name.startswith("_") and not name.endswith("__")} == set()
