import pytest

from tests.faults.conftest import health, scene  # noqa: F401
from tests.support.fleet import fleet  # noqa: F401


@pytest.fixture
def troubled(scene):  # noqa: F811
    """Starts a worker with those capabilities of `troubled.py` that `serve` names."""

    def start(serve, *args, ready=1, **env):
        worker = scene.spawn(*args, target="tests.everyday.troubled", SERVE=serve, **env)
        return worker.wait_for("worker ready", count=ready)

    return start
