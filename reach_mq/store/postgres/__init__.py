"""A store for several machines, on PostgreSQL. Start at `store.py`."""
