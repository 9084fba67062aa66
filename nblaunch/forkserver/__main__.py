"""`python -m nblaunch.forkserver LISTENER PATH` is the forkserver of a script's own Python."""

from nblaunch.forkserver.server import main

if __name__ == "__main__":
    main()
