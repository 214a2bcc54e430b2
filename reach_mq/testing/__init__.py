"""Test agents without a broker."""

from reach_mq.testing.context import FakeContext, FakeSyncContext, fake_context
from reach_mq.testing.fabric import Fabric

__all__ = ["Fabric", "FakeContext", "FakeSyncContext", "fake_context"]
