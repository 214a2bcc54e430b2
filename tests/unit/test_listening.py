"""The socket of a gateway or of a health port."""

import socket

import pytest

from reach_mq.listening import listen


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6_loopback(), reason="This machine has no IPv6.")
def test_a_host_may_be_an_ipv6_address():
    with (
        listen("::1", 0, flags="--host") as listener,
        socket.create_connection(listener.getsockname()[:2]) as connection,
    ):
        assert connection.getpeername()[0] == "::1"
