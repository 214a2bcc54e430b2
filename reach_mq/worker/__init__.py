"""The worker's side: agents, and the life of a task."""
