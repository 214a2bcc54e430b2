"""What happened to tasks: events on their way to the stream, and the index that is built from it."""
