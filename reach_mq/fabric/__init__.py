"""The connection to the broker and the store, which clients, workers and operators share."""
