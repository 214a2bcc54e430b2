"""Example agents. They use the public API only."""
