"""Handlers that only a process of their own can contain, and ways to see what became of them."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from reach_mq import Agent, SyncContext

SLEEP = [shutil.which("sleep"), "300"]
# It starts a program in a session of its own, with no inherited variable, and leaves that an orphan.
DAEMONIZE = (
    "import subprocess, sys; "
    "print(subprocess.Popen(sys.argv[1:], start_new_session=True, env={}, stdout=subprocess.DEVNULL).pid)"
)


def note(file, *words):
    with open(file, "a") as journal:
        journal.write("".join(f"{word}\n" for word in words))


def noted(file):
    return Path(file).read_text().splitlines() if Path(file).exists() else []


def alive(pids):
    found = []
    for pid in map(int, pids):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def wait_for_file(file):
    while not os.path.exists(file):
        time.sleep(0.01)


def spin():
    re.match(r"(a+)+$", "a" * 200 + "b")


def segfault():
    ctypes.string_at(0)


def start_programs():
    """Gives the ids of a plain program, one with its own session, and an orphan."""
    plain, leader = subprocess.Popen(SLEEP), subprocess.Popen(SLEEP, start_new_session=True)
    orphan = subprocess.check_output([sys.executable, "-S", "-c", DAEMONIZE, *SLEEP])
    return plain.pid, leader.pid, int(orphan)


def unruly(ctx: SyncContext, then: str = "return", journal: str = "", gate: str = "") -> int:
    """With a `journal` it starts three programs, and notes their ids and its own."""
    if journal:
        if survivors := alive(noted(journal)):
            raise AssertionError(f"An earlier attempt still has {survivors}")
        note(journal, os.getpid(), *start_programs())
    ctx.log.info("handler began", pid=os.getpid())
    if gate:
        wait_for_file(gate)
    {"return": lambda: None, "spin": spin, "segfault": segfault, "exit": lambda: os._exit(3)}[then]()
    return os.getpid()


def unruly_agent(lifespan=None, **options):
    agent = Agent("unruly", lifespan=lifespan)
    agent.capability("unruly", isolate=True, **options)(unruly)
    return agent
