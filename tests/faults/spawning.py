"""An agent that starts programs in every usual way. Each program leaves a file named for its process id."""

import asyncio
import multiprocessing
import os
import subprocess
import time
from pathlib import Path

from reach_mq import Agent

agent = Agent("spawning")
SLEEP = "/bin/sh -c ': > pids/$$; exec /bin/sleep 300'"
STUBBORN = f"trap '' TERM INT; {SLEEP}; :"
started = []


def sleep():
    Path(f"pids/{os.getpid()}").touch()
    time.sleep(300)


def in_process(method):
    multiprocessing.get_context(method).Process(target=sleep, daemon=True).start()


WAYS = {
    "popen": lambda: started.append(subprocess.Popen(SLEEP, shell=True)),
    "bare": lambda: started.append(subprocess.Popen(STUBBORN, shell=True, env={}, start_new_session=True)),
    "orphan": lambda: os.system(f"{SLEEP} &"),
    "fork": lambda: in_process("fork"),
    "spawn": lambda: in_process("spawn"),
}


@agent.capability("start")
async def start(ways: list[str]) -> None:
    for way in ways:
        if way == "asyncio":
            started.append(await asyncio.create_subprocess_shell(SLEEP))
        else:
            WAYS[way]()


@agent.capability("stuck")
def stuck() -> None:
    while True:
        subprocess.run(STUBBORN, shell=True)


@agent.capability("crash")
def crash() -> None:
    os._exit(9)
