"""How any process reaches a forkserver. The forkserver itself is in `nblaunch.forkserver`."""
