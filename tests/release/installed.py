"""A released reach-mq, installed from its commit. It uses the dependencies of the tests' own environment."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.processes import ROOT
from tests.support.servers import CACHE

COMMITS = {"0.1.0": "9abbd4e"}


def python_path(version):
    """A PYTHONPATH on which `reach_mq` is that release, and `tests` is today's."""
    folder = CACHE / "releases" / COMMITS[version]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            archive, target = Path(scratch, "source.tar"), Path(scratch, "installed")
            git = ["git", "archive", "--prefix=source/", f"--output={archive}", COMMITS[version]]
            _run(git, "The tests need the repository's history: git fetch --unshallow")
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={target}", archive]
            _run(pip, f"reach-mq {version} could not be built")
            target.rename(folder)
    return os.pathsep.join(map(str, (folder, ROOT)))


def _run(command, advice):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, f"{advice}\n{done.stderr[-2000:]}"
