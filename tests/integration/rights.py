"""Broker users with few rights."""

import re

import pytest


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


def all_but(name):
    """A permission for every name that does not begin with this one."""
    return f"^(?!{re.escape(name)})"
