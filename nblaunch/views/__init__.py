"""Widgets and static HTML."""
