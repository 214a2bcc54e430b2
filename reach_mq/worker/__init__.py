"""The running of a worker process: its start and stop, its lease, its heartbeats and its consumers."""
