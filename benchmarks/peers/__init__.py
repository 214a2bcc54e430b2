"""reach-mq side by side with other Python task queues. `make bench` runs it."""
