"""Files in params and results, and the storage that keeps those which are too large for a message."""
