"""Runs a program as rank 0 on fake tensors, in a process of its own, to estimate its memory."""
