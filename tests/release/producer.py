"""Sends tasks without a break until a file appears, on whichever release it runs. It prints how each has ended."""

import asyncio
import itertools
import json
import sys
from pathlib import Path

from reach_mq import Client


async def keep_sending(client, name, enough, way, **options):
    for number in itertools.takewhile(lambda _: not enough.exists(), itertools.count()):
        key, params = f"{name} {number}", {"fails": int(number % 5 == 0)}
        if way == "call":
            reply = await client.call("pay", params, idempotency_key=key, timeout=120)
        else:
            reply = await (await client.submit("pay", params, idempotency_key=key, **options)).result(120)
        print(json.dumps({"key": key, "status": reply.status}), flush=True)


async def main(name, gateways):
    enough = Path(f"enough {name}")
    async with Client() as direct, Client(gateways) as over_http, asyncio.TaskGroup() as lanes:
        for route, client in (("broker", direct), ("gateway", over_http)):
            for way, options in (("call", {}), ("submit", {}), ("delayed", {"delay": 0.5})):
                for lane in range(2):
                    lanes.create_task(
                        keep_sending(client, f"{name} {route} {way} {lane}", enough, way, **options)
                    )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
