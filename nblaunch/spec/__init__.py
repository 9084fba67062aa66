"""What a job is: options, batch arithmetic, schedules and checks. No torch, no I/O."""
