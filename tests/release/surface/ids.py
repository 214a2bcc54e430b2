"""Ids and keys that are computed and then stored. If one changed, finished work would run again."""

import asyncio

from reach_mq import Context
from reach_mq.protocol.names import callback_id, digest, replay_id
from reach_mq.testing import Fabric
from reach_mq.workflows.files import load_agent
from tests.release.pins import HERE


def facts():
    params = {"b": [1, 2.5, 1e21, None, True], "a": {"z": "茶", "y": ""}}
    yield f"digest of params: {digest(params)}"
    yield f"id of a replay: {replay_id('task')}"
    yield f"id of a callback: {callback_id('task')}"
    yield from sorted(f"key of a workflow's call: {key}" for key in asyncio.run(_keys_of_a_workflow()))


async def _keys_of_a_workflow():
    keys = []

    async def note(ctx: Context, **params):
        keys.append(ctx.idempotency_key)
        return {}

    async with Fabric(load_agent(HERE / "files/workflow.json")) as fabric:
        fabric.stub("stock.count", note)
        payload = {"order": 7, "skus": ["tea", "cup"]}
        (await fabric.client.call("stock.audit", payload, idempotency_key="audit-1")).unwrap()
    return keys
