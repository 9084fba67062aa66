"""Notebook code and values on their way to the ranks, and results on their way back."""
