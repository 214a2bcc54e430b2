"""What a worker spends on one task with 8 MiB of small rows, and with a tenth, beside one parse of its message.

python -m benchmarks.rows [--rounds 3]

The parse is pydantic's, from the message's bytes to the handler's arguments, in a fresh process. Memory is how far
the peak rises above that of a small task. Each figure is the median of the rounds.
"""

import argparse
import asyncio
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from pydantic import BaseModel, create_model
from pydantic_core import to_json

from reach_mq import Agent

MIB = 2**20
ROW = {"id": 123456, "name": "ada", "score": 0.5}


class Row(BaseModel):
    id: int
    name: str
    score: float


TYPES = {"dicts": list[dict], "models": list[Row]}
agent = Agent("rows")


@agent.capability("dicts")
async def dicts(rows: list[dict]) -> int:
    return len(rows)


@agent.capability("models")
async def models(rows: list[Row]) -> int:
    return len(rows)


@agent.capability("usage")
async def usage() -> tuple[float, float]:
    return used()


def used():
    """Seconds of CPU, and the peak in MiB. It needs Linux, where `getrusage` would give the parent's peak."""
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return time.process_time(), int(peak) / 1024


def params_of(size):
    return {"rows": [ROW] * (size // (len(to_json(ROW)) + 1) - 1)}


def one_parse(kind, path):
    model = create_model("Params", rows=TYPES[kind])
    model.model_validate_json(to_json(params_of(1000)))
    before = used()
    model.model_validate_json(path.read_bytes())
    return [after - earlier for earlier, after in zip(before, used(), strict=True)]


async def one_task(rig, kind, size):
    rig.worker("benchmarks.rows")
    params = params_of(size)
    async with rig.client() as client:
        (await client.call(kind, params_of(1000))).unwrap()
        before = (await client.call("usage")).unwrap()
        assert (await client.call(kind, params)).unwrap() == len(params["rows"])
        return [
            after - earlier
            for earlier, after in zip(before, (await client.call("usage")).unwrap(), strict=True)
        ]


def measure(broker, kind, size, rounds):
    from benchmarks.rig import a_rig

    ours, parses = [], []
    for _ in range(rounds):
        with a_rig(broker) as rig:
            ours.append(asyncio.run(one_task(rig, kind, size)))
            (path := rig.folder / "params.json").write_bytes(to_json(params_of(size)))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                parses.append(process.submit(one_parse, kind, path).result())
    (cpu, peak), (parse_cpu, parse_peak) = (map(median, zip(*each, strict=True)) for each in (ours, parses))
    return {
        "rows as": kind,
        "MiB": f"{size / MIB:.1f}",
        "CPU ms: the task, one parse": f"{1e3 * cpu:.0f}, {1e3 * parse_cpu:.0f}",
        "CPU, to one parse": f"{cpu / parse_cpu:.2f}×",
        "MiB: the task, one parse": f"{peak:.0f}, {parse_peak:.0f}",
        "memory, to one parse": f"{peak / parse_peak:.2f}×",
    }


def main():
    from benchmarks.rig import a_broker, print_rows  # not at the top, where the worker would load it too

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with a_broker() as broker:
        print_rows(measure(broker, kind, size, rounds) for kind in TYPES for size in (8 * MIB // 10, 8 * MIB))


if __name__ == "__main__":
    main()
