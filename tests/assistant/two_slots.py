"""The assistant, with room for two tasks at a time."""

from reach_mq import Agent
from workers import assistant, translator

agent = Agent("assistant", lifespan=translator.connect, calls=list(assistant.TOOLS.values()))
agent.capability("assistant.chat", durable=True, concurrency=2)(assistant.chat)
