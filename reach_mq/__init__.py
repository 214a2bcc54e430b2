"""A RabbitMQ worker fabric for AI agents."""
