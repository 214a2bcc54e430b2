"""Workflows: graphs of calls, written as data."""
