"""Warm start: a helper process that has imported torch forks the supervisor and the ranks."""
