"""What a user declares: agents, their handlers and options, and the context that a handler gets."""
