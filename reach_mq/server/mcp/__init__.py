"""Live capabilities as MCP tools. Only `http` needs the `[server]` extra."""
