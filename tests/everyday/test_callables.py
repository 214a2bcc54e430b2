"""Handlers as people really write them: partials, decorators, lambdas and methods."""

import asyncio
import contextvars
import json
import socket
import threading
import warnings
from collections.abc import AsyncIterator, Awaitable
from functools import partial, update_wrapper, wraps

import pytest
from pydantic import BaseModel, SecretStr

from reach_mq import Agent, ConfigError, Context, Status, SyncContext
from reach_mq.testing import Fabric
from tests.support import eventually


def offering(function, **options):
    agent = Agent("a", calls=["*"])
    agent.capability("it", **options)(function)
    return agent


async def result_of(function, params=None, **options):
    async with Fabric(offering(function, **options)) as fabric:
        fabric.stub("child", "from the child")
        return (await fabric.client.call("it", params, timeout=20)).unwrap()


def weather(city: str, api_key: str, units: str = "metric") -> str:
    """The weather in a city."""
    return f"{city} {api_key} {units}"


@pytest.mark.parametrize(
    "bound",
    [
        partial(weather, api_key="s3cret"),
        partial(partial(weather, api_key="first"), api_key="s3cret"),
        update_wrapper(partial(weather, api_key="s3cret"), weather),
    ],
)
async def test_what_a_partial_binds_is_used_and_never_published(bound):
    with pytest.warns(UserWarning, match="can override `api_key`.*bind by position") as warned:
        agent = offering(bound)
    assert (warned[0].filename, "s3cret" in str(warned[0].message)) == (__file__, False)
    async with Fabric(agent) as fabric:
        (capability,) = await fabric.client.discover()
        assert "s3cret" not in capability.model_dump_json()
        assert (capability.description, capability.input_schema["required"]) == (weather.__doc__, ["city"])
        assert (await fabric.client.call("it", {"city": "Oslo"})).result == "Oslo s3cret metric"
        assert (
            await fabric.client.call("it", {"city": "Oslo", "api_key": "mine"})
        ).result == "Oslo mine metric"


async def test_what_is_bound_by_position_or_cannot_be_sent_is_out_of_callers_reach():
    def query(api_key: str, text: str, connection: socket.socket) -> bool:
        return (api_key, connection) == ("s3cret", ours)

    with socket.socket() as ours, warnings.catch_warnings(action="error"):
        async with Fabric(offering(partial(query, "s3cret", connection=ours))) as fabric:
            assert (await fabric.client.call("it", {"text": "x"})).result is True
            for name in ("api_key", "connection"):
                assert (
                    await fabric.client.call("it", {"text": "x", name: "y"})
                ).error.code == "invalid_params"


def test_an_error_at_registration_does_not_quote_what_is_bound():
    def broken(api_key: str, connection: socket.socket): ...

    with pytest.raises(ConfigError, match="broken") as error:
        offering(partial(broken, api_key="s3cret"))
    assert "s3cret" not in str(error.value)


class Login(BaseModel):
    user: str = "ada"
    password: SecretStr = "s3cret"


async def test_a_secret_default_stays_out_of_the_schemas():
    def sign_in(
        login: Login = {"password": "s3cret"},  # noqa: B006
        key: SecretStr = SecretStr("s3cret"),  # noqa: B008
        spare: SecretStr | None = "s3cret",
        tries: int = 3,
    ) -> Login:
        return Login(user=key.get_secret_value(), password="x")

    async with Fabric(offering(sign_in)) as fabric:
        (capability,) = await fabric.client.discover()
        published = json.dumps([capability.input_schema, capability.output_schema])
        assert ("s3cret" in published, "***" in published) == (False, False)
        assert ('"default": 3' in published, '"default": "ada"' in published) == (True, True)
        assert (await fabric.client.call("it")).result["user"] == "s3cret"


async def double(n: int, ctx: Context) -> list:
    await ctx.progress(0.5)
    child = await ctx.submit("child", updates=True)
    assert [update async for update in child.updates()] == []
    return [2 * n, (await ctx.call("child")).result, (await child.result()).result, ctx.attempt]


def run_to_its_end(coroutine):
    return asyncio.run(coroutine)


def running(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return asyncio.run(function(*args, **kwargs))

    return wrapper


def running_out_of_sight(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return run_to_its_end(function(*args, **kwargs))

    return wrapper


def scheduling(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return asyncio.get_running_loop().create_task(function(*args, **kwargs))

    return wrapper


def by_position(function):
    @wraps(function)
    async def wrapper(*args):
        return await function(*args)

    return wrapper


def handing_on(n: int, ctx: Context) -> Awaitable[list]:
    return double(n, ctx)


@pytest.mark.filterwarnings("ignore:coroutine 'double' was never awaited")
@pytest.mark.parametrize(
    "function",
    [running(double), running_out_of_sight(double), scheduling(double), by_position(double), handing_on],
    ids=["running", "running out of sight", "scheduling", "by position", "handing on"],
)
async def test_a_wrapped_coroutine_runs_with_its_context(function):
    async with Fabric(offering(function)) as fabric:
        fabric.stub("child", "c")
        for n in (1, 2):
            assert (await fabric.client.call("it", {"n": n}, timeout=20)).unwrap() == [2 * n, "c", "c", 1]


async def test_a_wrapper_that_runs_a_loop_is_begun_once_and_in_a_thread():
    begun = []

    async def work() -> None: ...

    @wraps(work)
    def wrapper():
        begun.append(threading.current_thread())
        return asyncio.run(work())

    await result_of(wrapper)
    assert len(begun) == 1 and begun != [threading.current_thread()]


async def test_a_lambdas_coroutine_is_awaited_and_can_be_cancelled():
    states = []

    async def wait(seconds):
        states.append("begun")
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            states.append("cancelled")
            raise
        return seconds

    async with Fabric(offering(lambda seconds: wait(seconds))) as fabric:
        assert (await fabric.client.call("it", {"seconds": 0})).result == 0
        task = await fabric.client.submit("it", {"seconds": 3600})
        await eventually(lambda: len(states) == 2)
        assert await task.cancel() is Status.CANCELLED
        await eventually(lambda: states[-1] == "cancelled")


async def test_an_exit_in_a_lambdas_coroutine_ends_only_its_task():
    async def leave():
        raise SystemExit(3)

    async with Fabric(offering(lambda: leave())) as fabric:
        assert (await fabric.client.call("it")).error.message == "SystemExit: 3"


async def count(n: int) -> AsyncIterator[int]:
    for number in range(n):
        yield number


def counting(n: int) -> AsyncIterator[int]:
    return count(n)


@pytest.mark.parametrize("function", [lambda n: count(n), counting])
async def test_a_returned_async_generator_is_streamed(function):
    async with Fabric(offering(function)) as fabric:
        for _ in ("run", "replayed"):
            assert [chunk async for chunk in fabric.client.stream("it", {"n": 3}, idempotency_key="k")] == [
                0,
                1,
                2,
            ]


async def test_a_blocking_context_on_the_loop_is_an_error_and_no_deadlock():
    def handler(ctx: SyncContext):
        async def later():
            ctx.progress(1)

        return later()

    async with Fabric(offering(handler)) as fabric:
        assert "use `Context`" in (await fabric.client.call("it", timeout=20)).error.message


def test_a_method_without_its_object_is_refused_with_the_fix():
    agent = Agent("a")
    with pytest.raises(ConfigError, match=r'Service.greet` is a method.*\("name"\)\(service.greet\)'):

        class Service:
            @agent.capability("greet")
            def greet(self, name: str): ...

    with pytest.raises(ConfigError, match="not a classmethod"):

        class Other:
            @agent.capability("greet")
            @classmethod
            def greet(cls, name: str): ...


class Classifier:
    def bound(self, cls: str):
        return cls

    @staticmethod
    def static(cls: str):
        return cls

    async def __call__(self, cls: str):
        return cls


@pytest.mark.parametrize("function", [Classifier().bound, Classifier.static, Classifier()])
async def test_a_method_with_its_object_runs(function):
    assert await result_of(function, {"cls": "cat"}) == "cat"


def test_a_wrapper_that_hides_a_parameter_is_refused():
    @wraps(weather)
    def with_key(city):
        return weather(city, "s3cret")

    with pytest.raises(ConfigError, match=r"takes \(city.*\(city, api_key, units\). Register a function"):
        offering(with_key)


class Row(dict):
    """Like a row of Tortoise ORM, it gives itself when it is awaited."""

    def __await__(self):
        return self
        yield


async def test_a_result_that_is_awaitable_is_a_result():
    async def create():
        return Row(id=1)

    assert await result_of(create) == await result_of(lambda: Row(id=1)) == {"id": 1}


async def on_which_loop() -> int:
    return id(asyncio.get_running_loop())


@wraps(on_which_loop)
def from_scripts_too():
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(on_which_loop())
    return on_which_loop()


@wraps(on_which_loop)
def in_its_own_context():
    return contextvars.copy_context().run(asyncio.ensure_future, on_which_loop())


@pytest.mark.parametrize(
    "function", [from_scripts_too, in_its_own_context], ids=["either way", "own context"]
)
async def test_a_wrapper_that_only_names_a_way_to_run_a_loop_stays_on_the_workers(function):
    assert await result_of(function) == id(asyncio.get_running_loop())


async def test_each_task_gets_its_own_copy_of_a_bound_list():
    def remember(item: str, history: list):
        history.append(item)
        return history

    with pytest.warns(UserWarning):
        agent = offering(partial(remember, history=[]))
    async with Fabric(agent) as fabric:
        assert [(await fabric.client.call("it", {"item": item})).result for item in "ab"] == [["a"], ["b"]]
