"""The server: one round, its messages, its groups and its steps."""
