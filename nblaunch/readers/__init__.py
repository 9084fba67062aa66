"""What a program writes, read as terminal lines, metrics, failures and stacks."""
