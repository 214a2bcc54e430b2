"""Runs made-up durable handlers in real workers, under made-up mishaps, and checks what was promised."""
