"""The life of one task in a worker, from its delivery to its ack. Start at `executor.py`."""
