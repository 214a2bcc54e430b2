"""Runs a `def` handler in child processes, which can be killed. The worker's way in is `pool.py`."""
