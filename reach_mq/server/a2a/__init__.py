"""Exposed capabilities as the skills of one A2A agent. All but `routes` needs the `[a2a]` extra."""
