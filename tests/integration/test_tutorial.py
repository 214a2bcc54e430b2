"""Follows docs/tutorial.md from top to bottom, as its reader does."""

import re
import shlex

from tests.support import eventually_sync
from tests.support.processes import ROOT
from tests.support.recipes import blocks

BLOCKS = blocks(ROOT / "docs/tutorial.md")


def output_of(reach, line):
    line = re.sub(r"\$\((.*)\)", lambda inner: reach.run(*shlex.split(inner[1])[1:]).stdout, line)
    program, *arguments = shlex.split(line)
    if program == "cat":
        return "".join((reach.folder / name).read_text() for name in arguments)
    done = reach.run(*arguments)
    return done.stdout + done.stderr


def fits(shown, output):
    """On the page, `...` stands for anything, and columns may be narrower."""
    shown, output = " ".join(shown.split()), " ".join(output.split())
    return re.fullmatch(".*".join(map(re.escape, shown.split("..."))), output)


def add_to_the_file(reach, code, worker):
    starts = worker.output.count("worker ready") if worker else 0
    with (reach.folder / "desk.py").open("a") as file:
        file.write(f"{code}\n\n")
    if worker:
        worker.wait_for("worker ready", count=starts + 1)


def test_every_command_prints_what_the_page_shows(reach):
    worker, commands = None, 0
    for language, _, text in BLOCKS:
        if language == "python":
            add_to_the_file(reach, text, worker)
        elif language == "sh":
            start = shlex.split(text)[1:]
            worker = reach.spawn(*start).wait_for("worker ready")
        else:
            for line, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text):
                if line.startswith("reach signal"):
                    worker.terminate()
                    worker.wait()
                    worker = reach.spawn(*start).wait_for("worker ready")
                elif "waiting" in shown:
                    eventually_sync(lambda line=line: "waiting" in output_of(reach, line))
                output = output_of(reach, line)
                assert fits(shown, output), f"$ {line}\n{output}"
                commands += 1
    assert commands == sum(block.code.count("$ ") for block in BLOCKS) > 0
