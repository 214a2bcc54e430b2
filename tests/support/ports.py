"""Ports that stay ours while a server is down, even with several test runs on one machine."""

import random
import socket

# Below the range from which Linux and macOS pick ports for outgoing connections,
# and above the ports that RabbitMQ uses by default.
PORTS = range(26_000, 32_000)

_claims = []


def free_port():
    """A TCP port on which nothing listens, and which no other caller gets while this process lives."""
    # Not the module's own generator: a seeded test must not depend on ports, or repeat them.
    for port in random.SystemRandom().sample(PORTS, 500):
        # The UDP port of the same number is the claim, which the system drops when we exit.
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port
    raise RuntimeError(f"No free port in {PORTS}")
