"""Starting, finding and following jobs from Python."""
