"""A trainer's flags and config files, to and from our batch, rate and layout numbers."""
