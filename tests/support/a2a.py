"""A2A's own client and server, and its wire."""

import asyncio
import socket
import uuid
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import uvicorn
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from google.protobuf.json_format import MessageToDict, ParseDict
from starlette.applications import Starlette

from tests.support.waiting import eventually

VERSION = {"A2A-Version": "1.0"}


def message(*parts, skill=None, task=None, **fields):
    """As JSON. A part is given as its text, or as JSON."""
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    fields |= {"metadata": {"skill": skill}} if skill else {}
    fields |= {"taskId": task["id"]} if task else {}
    return {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": parts, **fields}


def state(holder):
    return holder["status"]["state"].removeprefix("TASK_STATE_").lower()


def parts_of(task):
    return [part for artifact in task.get("artifacts", ()) for part in artifact["parts"]]


class Sdk:
    """The SDK's client, with JSON on both sides."""

    def __init__(self, blocking, streaming):
        self._blocking, self._streaming = blocking, streaming

    async def send(self, sent, **configuration):
        request = ParseDict({"message": sent, "configuration": configuration}, types.SendMessageRequest())
        [answer] = [each async for each in self._blocking.send_message(request)]
        return MessageToDict(answer.task)

    async def stream(self, sent):
        async for event in self._streaming.send_message(
            ParseDict({"message": sent}, types.SendMessageRequest())
        ):
            yield MessageToDict(event)

    async def subscribe(self, task):
        async for event in self._streaming.subscribe(types.SubscribeToTaskRequest(id=task["id"])):
            yield MessageToDict(event)

    async def get(self, task):
        return MessageToDict(await self._blocking.get_task(types.GetTaskRequest(id=task["id"])))

    async def cancel(self, task):
        return MessageToDict(await self._blocking.cancel_task(types.CancelTaskRequest(id=task["id"])))

    async def list(self, **filters):
        return MessageToDict(await self._blocking.list_tasks(ParseDict(filters, types.ListTasksRequest())))

    async def until(self, task, wanted):
        async def has_it():
            return state(now := await self.get(task)) == wanted and now

        return await eventually(has_it)


@asynccontextmanager
async def sdk_client(url, headers=None):
    async with httpx.AsyncClient(headers=headers, timeout=90, trust_env=False, verify=False) as http:
        configs = [ClientConfig(httpx_client=http, streaming=each) for each in (False, True)]
        yield Sdk(*[await create_client(url, config) for config in configs])


def rpc_body(method, **params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


async def rpc(served, method, headers=None, **params):
    """The gateway's whole answer, as JSON."""
    response = await served.http.post(
        "/a2a", json=rpc_body(method, **params), headers=VERSION | (headers or {})
    )
    return response.json()


def text_after(events):
    """The artifact's text, for a reader that appends and replaces as it is told."""
    parts = []
    for event in events:
        if "task" in event:
            parts = parts_of(event["task"])
        elif update := event.get("artifactUpdate"):
            parts = [*(parts if update.get("append") else []), *update["artifact"]["parts"]]
    return "".join(part["text"] for part in parts)


class _Script(AgentExecutor):
    def __init__(self, script, seen):
        self._script, self._seen = script, seen

    async def execute(self, context, event_queue):
        self._seen.messages.append(MessageToDict(context.message))
        self._seen.headers = context.call_context.state["headers"]
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)

        async def begin():
            status = types.TaskStatus(state=types.TaskState.TASK_STATE_SUBMITTED)
            task = types.Task(id=context.task_id, context_id=context.context_id, status=status)
            await event_queue.enqueue_event(task)

        updater.begin, updater.queue = begin, event_queue
        await self._script(context, updater)

    async def cancel(self, context, event_queue):
        self._seen.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@asynccontextmanager
async def sdk_server(script, *, binding="JSONRPC", interface=None, routes=()):
    """An agent on the SDK's server. `await script(context, updater)` handles each message."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        seen = SimpleNamespace(url=url, messages=[], cancelled=[])
        card = types.AgentCard(
            name="outside",
            description="An outside agent.",
            version="1",
            supported_interfaces=[
                types.AgentInterface(
                    url=interface or f"{url}/rpc", protocol_binding=binding, protocol_version="1.0"
                )
            ],
            capabilities=types.AgentCapabilities(streaming=True),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[types.AgentSkill(id="help", name="Help", description="Helps.", tags=["help"])],
        )
        handler = DefaultRequestHandler(_Script(script, seen), InMemoryTaskStore(), card)
        own = (
            create_jsonrpc_routes(handler, "/rpc")
            if binding == "JSONRPC"
            else create_rest_routes(handler, path_prefix="/rpc")
        )
        app = Starlette(routes=[*routes, *create_agent_card_routes(card), *own])
        server = uvicorn.Server(
            uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=1)
        )
        running = asyncio.create_task(server._serve([listener]))
        try:
            yield seen
        finally:
            server.should_exit = True
            await running
            await handler.aclose()
