"""`python -m nblaunch` is the `nblaunch` command."""

from nblaunch.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
