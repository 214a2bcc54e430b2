"""When a worker trusts its lease, and when it may take over those of others."""

import pytest

from reach_mq.protocol.errors import Unavailable
from reach_mq.worker.lease import Lease
from tests.support import eventually
from tests.support.clock import ManualClock


class Store:
    def __init__(self):
        self.away, self.tries = False, 0

    def renew(self, _owner, _seconds):
        self.tries += 1
        if self.away:
            raise Unavailable("The store is away.")


@pytest.fixture
async def taken():
    """A lease of half a second, which is renewed every tenth."""
    store, clock = Store(), ManualClock()
    lease = Lease(store, "owner", 0.5, lambda: None, clock)
    await lease.take()
    yield lease, store, clock
    await lease.give_up(lambda: False)


async def test_a_new_worker_takes_tasks_at_once_and_takes_over_only_after_one_renewal_period(taken):
    lease, _, clock = taken
    assert (lease.held, lease.may_take_over) == (True, False)
    clock.now = 0.1
    assert (lease.held, lease.may_take_over) == (True, True)


async def test_after_an_outage_it_gives_the_others_one_period_to_renew(taken):
    lease, store, clock = taken
    store.away, clock.now = True, 0.2
    await eventually(lambda: not lease.held)

    store.away, clock.now, tries = False, 10, store.tries
    await eventually(lambda: store.tries > tries and not lease._failing)
    assert not lease.held
    clock.now = 10.11
    assert lease.held


async def test_no_error_of_the_store_or_the_watch_ends_the_renewals():
    class Failing(Store):
        def renew(self, owner, seconds):
            super().renew(owner, seconds)
            if self.tries == 2:
                raise MemoryError

    store = Failing()
    lease = Lease(store, "owner", 0.05, lambda: 1 / 0)
    await lease.take()
    await eventually(lambda: store.tries > 3)
    await lease.give_up(lambda: False)
