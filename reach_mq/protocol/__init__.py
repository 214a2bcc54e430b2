"""The wire protocol and the words that every layer shares."""
