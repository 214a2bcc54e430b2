"""Imports reach-mq once, and then forks a `reach` command for each request. `forked.py` is its client.

A request is one datagram on the socket that the argument names. It carries four descriptors: the command's three
streams, and a line to the client. On that line comes the command as JSON. Back go its process id, and later its
exit code. The server ends when its stdin closes.
"""

import atexit
import gc
import importlib
import io
import json
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil

# Three are scripts. The last starts threads when it is imported, which a fork does not copy.
NOT_PRELOADED = ("reach_mq.__main__", "reach_mq.cli.reaper", "reach_mq.local.installer", "reach_mq.semantic")
lines = {}  # by process id
exit_codes = []  # the command's, once it has one


def preload():
    import reach_mq
    from reach_mq.protocol.messages import Model

    package = Path(reach_mq.__file__).parent
    for file in sorted(package.rglob("*.py")):
        name = ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        if not name.startswith(NOT_PRELOADED):
            importlib.import_module(name)
    assert psutil.Process().num_threads() == 1, "An import has started a thread. Add it to NOT_PRELOADED."
    models = [Model]
    for model in models:
        model.model_rebuild()
        models += model.__subclasses__()
    gc.freeze()  # A collection in a child would otherwise copy every page.


def report_exits(*_):
    # A further signal can start this again at any line, so it asks the system and keeps no list of its own.
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG)) != (0, 0):
            pid, status = ended
            with lines.pop(pid) as line, suppress(OSError):
                line.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))


def serve():
    """Returns only in a child, with its descriptors."""
    requests = socket.socket(fileno=int(sys.argv[1]))
    signal.signal(signal.SIGCHLD, report_exits)
    while sys.stdin not in select.select([sys.stdin, requests], [], [])[0]:
        _, (*streams, line), _, _ = socket.recv_fds(requests, 1, 4)
        # A child that ends at once must not be collected before it is listed.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if pid := os.fork():
            lines[pid] = socket.socket(fileno=line)
            for stream in streams:
                os.close(stream)
        else:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (requests, *lines.values()):
                inherited.close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        if not pid:
            return streams, line
    os._exit(0)


def become_command(streams, line):
    """Leave the process as `python -u -m reach_mq` would find it."""
    os.setsid()
    with socket.socket(fileno=line) as client, client.makefile() as text:
        command = json.loads(text.readline())
        client.sendall(b"%d\n" % os.getpid())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = io.TextIOWrapper(io.FileIO(1, "w", closefd=False), write_through=True)
    sys.stderr = sys.__stderr__ = io.TextIOWrapper(io.FileIO(2, "w", closefd=False), write_through=True)
    os.chdir(command["cwd"])
    os.environ.clear()
    os.environ.update(command["env"])
    sys.path.insert(0, command["cwd"])
    sys.argv[1:] = command["args"]


def leave_quickly():
    """This is the last exit handler. Python would go on to free each preloaded module, and copy every page."""
    for code in exit_codes:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


if __name__ == "__main__":
    atexit.register(leave_quickly)
    preload()
    become_command(*serve())
    try:
        runpy.run_module("reach_mq", run_name="__main__", alter_sys=True)
    except SystemExit as leaving:
        if isinstance(leaving.code, int):
            exit_codes.append(leaving.code)
        raise
