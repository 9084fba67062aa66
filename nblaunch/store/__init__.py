"""The run folder: the only thing that a job and its watchers share."""
