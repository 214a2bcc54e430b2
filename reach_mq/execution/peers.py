"""Finds another instance for a task that this one cannot take, as happens while versions run side by side."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from reach_mq.directory.roster import READS_ITS_LANE, Roster, by_version
from reach_mq.protocol.messages import Request
from reach_mq.protocol.names import in_pool

MAX_REFUSALS = 32


class Peer(NamedTuple):
    pool: str
    release: str
    features: list[str] | None  # None for 0.1.0, and for agents in other languages
    reads_lane: bool


def release_name(pool: str, digest: str) -> str:
    """With the description's digest, because code often changes while its version stays."""
    return f"{pool}#{digest[:8]}"


def honouring(roster: Roster, request: Request) -> Peer | None:
    """An instance that has every feature which the request requires."""
    required = set(request.requires or ())
    return _best([peer for peer in _peers(roster, request) if required <= set(peer.features or ())])


def not_yet_asked(roster: Roster, request: Request) -> Peer | None:
    """An instance that may accept the params. Only its own validators can tell, so each is asked in turn."""
    refused_by = request.refused_by or []
    if len(refused_by) >= MAX_REFUSALS:
        return None
    return _best([peer for peer in _peers(roster, request) if peer.release not in refused_by])


def _best(peers: list[Peer]) -> Peer | None:
    # A 0.1.0 worker rejects for good what it cannot take, so it is asked last.
    return max(peers, key=lambda p: (p.reads_lane, p.features is not None, by_version(p.pool)), default=None)


def _peers(roster: Roster, request: Request) -> Iterator[Peer]:
    providers = roster.providers.get(request.capability)
    for name, pool in providers.pools.items() if providers else ():
        if not (in_pool(request.agent, name) if request.agent else pool.weight != 0):
            continue
        for instance, offer in pool.offers.items():
            heartbeat = roster.heard[instance].heartbeat
            # A 0.1.0 standby would send an undirected task straight back.
            if request.agent or not heartbeat.standby or heartbeat.features is not None:
                release = release_name(name, offer.digest)
                yield Peer(name, release, heartbeat.features, offer.state in READS_ITS_LANE)
