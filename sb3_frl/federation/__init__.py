"""The server: one round, its messages, its groups and its steps. It needs neither torch nor SB3."""
