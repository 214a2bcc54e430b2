import pytest

from tests.faults.scene import Health, Scene
from tests.support.fleet import fleet, publishes  # noqa: F401


@pytest.fixture
def scene(broker, tmp_path):
    """A module that stops or reconfigures its broker overrides `broker` with one of its own."""
    with Scene(broker, tmp_path) as scene:
        yield scene


@pytest.fixture
def health():
    return Health()
