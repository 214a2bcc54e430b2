"""Broker users with few rights, and what `reach doctor` says of a set-up."""

import re

import pytest

from reach_mq.admin.doctor import examine
from reach_mq.fabric.connection import FabricConnection
from reach_mq.settings import Settings


@pytest.fixture
def restricted(broker, where):
    """Gives `where` for a user with these permissions, in which `reach` stands for the test's namespace."""
    name = where["namespace"]

    def restricted(**permissions):
        patterns = dict.fromkeys(("configure", "write", "read"), ".*") | permissions
        broker.api(f"users/{name}", "PUT", {"password": "secret", "tags": ""})
        broker.api(
            f"permissions/%2F/{name}",
            "PUT",
            {right: re.sub("reach", name, pattern) for right, pattern in patterns.items()},
        )
        return where | {"url": where["url"].replace("guest:guest", f"{name}:secret")}

    yield restricted
    broker.api(f"users/{name}", "DELETE")


def connection_to(where):
    return FabricConnection(
        Settings.load(url=where["url"], store_url=where["store"], namespace=where["namespace"])
    )


async def errors(where):
    async with connection_to(where) as fabric:
        return [finding for finding in await examine(fabric) if finding.level == "error"]


def all_but(name):
    """A permission for every name that does not begin with this one."""
    return f"^(?!{re.escape(name)})"
