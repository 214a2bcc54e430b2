"""A run of a durable handler, on the worker's side of `agents/journal.py`. Start at `attempt.py`."""
