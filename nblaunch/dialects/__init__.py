"""A trainer's flags and config files, to and from the batch, learning rate and layout numbers."""
