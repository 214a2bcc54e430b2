"""The producer's side: asking for tasks and following them."""
