"""Who is alive and what they offer, built in each process from heartbeats."""
