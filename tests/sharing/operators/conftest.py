import pytest

from tests.support.gateway import gateway
from tests.support.helpdesk import helpdesk


@pytest.fixture
async def desk(site):
    """`site`, with the helpdesk as its agent, and a gateway."""
    site.agent = helpdesk()
    async with gateway(site.where) as served:

        async def get(path, **query):
            response = await served.http.get(path, params=query)
            assert response.status_code == 200, response.text
            return response.json()

        site.http, site.get, site.app = served.http, get, served.app
        yield site
        site.agent.gate.set()
