"""Test agents without a broker."""

from reach_mq.testing.context import FakeContext, FakeSyncContext, fake_context
from reach_mq.testing.fabric import Fabric
from reach_mq.testing.journal import OutcomeUnknown
from reach_mq.testing.sync import SyncFabric

__all__ = ["Fabric", "FakeContext", "FakeSyncContext", "OutcomeUnknown", "SyncFabric", "fake_context"]
