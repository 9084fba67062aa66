"""Launchers: the command that starts each one, and how to read a command that was typed."""
