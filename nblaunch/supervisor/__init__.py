"""The detached process that queues a job, owns its processes and records how it goes."""
