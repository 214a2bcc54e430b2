"""Values arrive as they were sent, or the error names the field."""

import base64
import subprocess
import sys
from typing import Annotated, Any

import numpy
import pytest
from pydantic import (
    AliasChoices,
    AliasGenerator,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    computed_field,
    dataclasses,
)
from pydantic.alias_generators import to_camel

from reach_mq import Agent
from reach_mq.client.requests import build_request
from reach_mq.testing import Fabric


class Written(BaseModel):
    user_id: int = Field(0, serialization_alias="userId")


class Read(BaseModel):
    user_id: int = Field(0, validation_alias="uid")


class Both(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    user_id: int = Field(
        0, validation_alias=AliasChoices("uid", AliasPath("user", 0)), serialization_alias="ID"
    )


class Generated(BaseModel):
    model_config = ConfigDict(alias_generator=AliasGenerator(serialization_alias=to_camel), extra="allow")
    user_id: int = 0

    @computed_field
    def twice_that(self) -> int:
        return 2 * self.user_id


class ByNameOnly(BaseModel):
    model_config = ConfigDict(validate_by_alias=False, validate_by_name=True)
    user_id: int = Field(0, alias="userId")


class OwnInit(BaseModel):
    user_id: int = Field(0, serialization_alias="userId")

    def __init__(self, **fields):
        super().__init__(**fields)


@dataclasses.dataclass
class Data:
    user_id: Annotated[int, Field(serialization_alias="userId")] = 0


class Tree(BaseModel):
    type: int = Field(0, serialization_alias="metadata")
    default: list["Tree"] = Field([], serialization_alias="children")


MODELS = [
    Written(user_id=7),
    Read(uid=7),
    Both(uid=7),
    Generated(user_id=7, more=1),
    ByNameOnly(user_id=7),
    OwnInit(user_id=7),
    Data(7),
    Tree(type=7, default=[Tree(type=8)]),
]


@pytest.mark.parametrize("sent", MODELS, ids=lambda model: type(model).__name__)
async def test_a_model_arrives_equal_in_params_and_through_unwrap(sent):
    agent, kind, seen = Agent("a"), type(sent), []

    @agent.capability("nested")
    async def nested(users: dict[str, list[kind]], n: int = 0) -> kind:
        seen.append(users["all"][0])
        return users["all"][0]

    @agent.capability("alone")
    async def alone(user: kind):
        seen.append(user)
        return user

    async with Fabric(agent) as fabric:
        replies = [
            await fabric.client.call("nested", {"users": {"all": [sent]}}),
            await fabric.client.call("alone", sent if isinstance(sent, BaseModel) else {"user": sent}),
        ]
    assert [reply.unwrap(kind) for reply in replies] == seen == [sent, sent]


async def test_a_childs_result_that_is_passed_on_as_it_came_keeps_its_values():
    agent = Agent("a")

    @agent.capability("it")
    async def relay() -> Written:
        return {"userId": 7}

    async with Fabric(agent) as fabric:
        assert (await fabric.client.call("it")).result == {"userId": 7}


def test_params_are_written_as_in_the_first_release_so_their_digests_stay():
    params = {"written": Written(user_id=7), "read": Read(uid=7)}
    assert build_request("it", params, limit=1000).params == {
        "written": {"userId": 7},
        "read": {"user_id": 7},
    }


async def reply_with(result, annotation=Any):
    agent = Agent("a")

    @agent.capability("it")
    def give() -> annotation:
        return result

    async with Fabric(agent) as fabric:
        return await fabric.client.call("it")


class Scored(BaseModel):
    score: float
    more: Any = None


@pytest.mark.parametrize("annotation", [Any, dict, dict[str, Any]])
async def test_numpys_values_are_sent(annotation):
    result = {
        "score": numpy.float32(0.5),
        "counts": {numpy.int64(1): numpy.uint8(2)},
        "hit": numpy.bool_(True),
        "vectors": numpy.eye(2, dtype="float16"),
        "at": numpy.datetime64("2026-01-02T03:04:05.000000006"),
        "none": None,
    }
    assert (await reply_with(result, annotation)).unwrap() == {
        "score": 0.5,
        "counts": {"1": 2},
        "hit": True,
        "vectors": [[1, 0], [0, 1]],
        "at": "2026-01-02T03:04:05.000000006",
        "none": None,
    }


async def test_numpys_values_fit_annotations_and_params():
    assert (await reply_with(numpy.ones(2, dtype="float32"), list[float])).unwrap() == [1, 1]
    scored = Scored(score=numpy.float32(0.5), more=numpy.arange(2))
    assert (await reply_with(scored, Scored)).unwrap() == {"score": 0.5, "more": [0, 1]}
    assert build_request("it", {"v": numpy.arange(2), "w": None}, limit=99).params == {"v": [0, 1], "w": None}


def test_numpy_is_not_imported_for_that():
    program = "import sys, reach_mq.testing; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("result", "annotation", "said"),
    [
        ({"hits": [{"score": 1.0}, {"score": float("nan")}]}, Any, "`hits.1.score` is nan"),
        ({"vector": numpy.array([1, numpy.inf], dtype="float32")}, dict, "`vector.1` is inf"),
        (Scored(score=float("nan")), Scored, "`score` is nan"),
        ([Scored(score=float("nan"))], Any, "`0.score` is nan"),
        (float("nan"), float, "it is nan"),
        (
            {"image": b"\x89PNG"},
            Any,
            "`image` is binary data, and JSON has no raw bytes. Send `File.from_bytes",
        ),
        (b"\x89PNG", bytes, "it is binary data"),
        ({"it": object()}, Any, "unknown type: <class 'object'>"),
    ],
)
async def test_what_json_cannot_carry_is_named(result, annotation, said):
    error = (await reply_with(result, annotation)).error
    assert error.code == "invalid_result" and said in error.message


async def test_a_bytes_param_is_text_and_binary_data_is_pointed_to_file():
    agent = Agent("a")

    @agent.capability("it")
    async def length(data: bytes) -> int:
        return len(data)

    async with Fabric(agent) as fabric:
        assert (await fabric.client.call("it", {"data": base64.b64encode(b"abc").decode()})).result == 4
        assert "`File.from_bytes" in (await fabric.client.call("it", {"data": b"\xff"})).error.message


class Webhook(BaseModel):
    model_config = ConfigDict(extra="ignore")
    id: int | None = Field(None, validation_alias="customer_id")
    owner: str | None = Field(None, validation_alias=AliasPath("owner", "login"))


class Closed(Webhook):
    model_config = ConfigDict(extra="forbid")


@pytest.mark.parametrize("isolate", [False, True])
async def test_a_fields_plain_name_is_read_only_from_the_models_own_data(isolate):
    agent = Agent("a")

    @agent.capability("hook", isolate=isolate)
    def hook(event: Webhook) -> list:
        return [event.id, event.owner]

    @agent.capability("closed")
    def closed(event: Closed) -> None: ...

    sent = Webhook.model_validate({"customer_id": 7, "owner": {"login": "ada"}})
    async with Fabric(agent) as fabric:
        call = fabric.client.call
        assert (await call("hook", sent)).result == [7, "ada"]
        for foreign in ({"id": "evt_1"}, {"owner": {"name": "x"}}):
            assert (await call("hook", foreign)).result == [None, None]
        assert (await call("hook", {"customer_id": "x"})).error.message.startswith(
            "Wrong params: customer_id: "
        )
        assert (await call("closed", {"id": 7})).error.message.startswith("Unknown param `id`")


async def test_a_param_may_have_an_alias_of_its_own():
    agent = Agent("a")

    @agent.capability("it")
    def mail(sender: str = Field(alias="from")) -> str:
        return sender

    async with Fabric(agent) as fabric:
        assert (await fabric.client.call("it", {"from": "ada"})).result == "ada"


async def test_a_result_that_holds_itself_is_refused():
    result = {}
    result |= {"one": result, "two": [result]}
    assert (await reply_with(result)).error.code == "invalid_result"
