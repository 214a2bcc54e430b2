"""The gateway: REST, callbacks, HTTP agents, MCP and the console."""
