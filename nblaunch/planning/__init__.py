"""From a spec and the machine's facts to a plan."""
