"""nblaunch beside the other launchers. `make bench` runs it all."""
