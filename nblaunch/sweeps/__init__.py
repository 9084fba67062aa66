"""Chooses, starts and prunes the jobs of a sweep."""
