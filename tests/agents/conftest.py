"""Capabilities as other agents and their frameworks meet them."""

import asyncio
import enum
from contextlib import AsyncExitStack
from datetime import datetime
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from reach_mq import Agent, Client, Context, Fail, File, Worker
from reach_mq.admin import tokens
from tests.support.a2a import sdk_client
from tests.support.durable_shop import suspend_soon
from tests.support.gateway import gateway

MASTER = "s3cret"


class Place(BaseModel):
    city: str


class Seat(enum.Enum):
    WINDOW = "window"
    AISLE = "aisle"


class Ticket(BaseModel):
    to: Place
    leaves: datetime
    price: Decimal
    code: str = Field(pattern=r"^(?P<line>[A-Z]+)\d+$")
    legs: tuple[int, str]


def _is_even(number):
    assert number % 2 == 0, "an even number is needed"
    return number


class Verdict(BaseModel):
    ok: bool
    days: Annotated[int, AfterValidator(_is_even)] = 0
    seat: Seat = Seat.AISLE
    rank: Literal[1, 2] = 1
    via: Place | None = None


@pytest.fixture
def travel(monkeypatch):
    """An agent, and what its handlers have done."""
    suspend_soon(monkeypatch)
    agent = Agent("travel", "1", calls=["*"])
    travel = SimpleNamespace(agent=agent, did=[], gate=asyncio.Event())

    @agent.capability("trip.book")
    async def book(to: Place, stops: list[Place] | None = None, note: str = "") -> Ticket:
        """Books a trip."""
        travel.did.append((to, stops, note))
        if to.city == "Atlantis":
            raise Fail("NO_SUCH_CITY", "Nothing goes there.")
        return Ticket(to=to, leaves=datetime(2030, 1, 2, 9), price="9.50", code="SK1", legs=(1, "train"))

    @agent.capability("trip.greet", text_param="text", examples=["say hello to somebody"])
    async def greet(text: str, ctx: Context, times: int = 1) -> str:
        """Greets."""
        travel.did.append((text, ctx.meta, ctx.deadline))
        return f"Hello, {text}!" * times

    @agent.capability("trip.refund", durable=True)
    async def refund(ctx: Context, rounds: int = 1) -> list[Verdict]:
        await ctx.step("read", travel.did.append, "read")
        await ctx.emit("Let me ask.")
        return [
            await ctx.wait(f"approval-{index}", type=Verdict, question=f"Refund {index}?")
            for index in range(rounds)
        ]

    @agent.capability("trip.cancel", durable=True)
    async def cancel(ctx: Context):
        await ctx.on_failure("note", "trip.greet", {"text": "undone"})
        return (await ctx.call("trip.refund")).unwrap()

    @agent.capability("trip.narrate")
    async def narrate(ctx: Context) -> None:
        await ctx.emit("before")
        await ctx.call("trip.refund")
        await ctx.emit("after")

    @agent.capability("trip.sign_in", durable=True)
    async def sign_in(ctx: Context) -> int:
        return len((await ctx.wait("password", type=SecretStr)).get_secret_value())

    @agent.capability("trip.tell", durable=True, backoff=0)
    async def tell(ctx: Context) -> None:
        async def speak():
            await ctx.emit(f"try {ctx.attempt}. ")
            await travel.gate.wait()
            if ctx.attempt == 1:
                raise ConnectionError

        await ctx.emit("Once, ")
        await ctx.step("speak", speak)
        await ctx.emit("The end.")

    @agent.capability("trip.hold")
    async def hold(ctx: Context) -> str:
        travel.did.append("began")
        try:
            await ctx.progress(0.5, "Half way.")
            await travel.gate.wait()
        except asyncio.CancelledError:
            travel.did.append("stopped")
            raise
        return "done"

    @agent.capability("trip.copy")
    async def copy(doc: File, times: int = 1) -> dict[str, File]:
        return {"copy": File.from_bytes(await doc.read() * times, f"copy-of-{doc.name}", doc.content_type)}

    @agent.capability("trip.echo")
    async def echo(value):
        return value

    return travel


@pytest.fixture
async def fleet(namespace, travel, tmp_path, monkeypatch):
    """A worker, a client and two gateways, `one` and `other`. `await token(name, **grants)` gives headers."""
    monkeypatch.setenv("REACH_FILES_URL", str(tmp_path / "files"))
    where = {"url": f"memory://{namespace}"}
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        await enter(Worker(travel.agent, **where, grace=0))
        one, other = [await enter(gateway(where, api_token=MASTER, underscores=True)) for _ in range(2)]

        async def token(name, **grants):
            secret = await tokens.create(one.app.state.fabric, name, **grants)
            return {"Authorization": f"Bearer {secret}"}

        yield SimpleNamespace(
            where=where,
            one=one,
            other=other,
            client=await enter(Client(**where)),
            token=token,
            master={"Authorization": f"Bearer {MASTER}"},
            enter=enter,
        )


@pytest.fixture
async def one(fleet):
    """A2A's own client, on the first gateway."""
    return await fleet.enter(sdk_client(fleet.one.url, fleet.master))


@pytest.fixture
async def other(fleet):
    return await fleet.enter(sdk_client(fleet.other.url, fleet.master))
