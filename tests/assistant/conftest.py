import pytest

from reach_mq.testing import Fabric
from tests.support.stand_in import StandIn
from workers import assistant, shop


@pytest.fixture
def model(monkeypatch):
    with StandIn() as model:
        monkeypatch.setenv("LLM_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv("LLM_MODEL", "tiny")
        monkeypatch.setenv("LLM_API_KEY", "k3y")
        yield model


@pytest.fixture
async def client(model):
    async with Fabric(assistant.agent, shop.agent) as fabric:
        yield fabric.client
