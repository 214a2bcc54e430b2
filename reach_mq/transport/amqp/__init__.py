"""RabbitMQ, through aio-pika."""
