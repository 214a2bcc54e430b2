"""Real processes, brokers and stores, made to fail."""
