"""`python -m nblaunch.sweeps LOCK` reads a payload from stdin, detaches, and runs the sweep."""

import os
import sys


def main() -> None:
    lock, text = int(sys.argv[1]), sys.stdin.buffer.read()
    if os.fork():  # before the imports, which the launching cell need not wait for
        os._exit(0)
    os.set_inheritable(lock, False)

    from nblaunch.spec.codec import from_json
    from nblaunch.sweeps.payload import SweepPayload
    from nblaunch.sweeps.process import SweepProcess
    from nblaunch.system.log import start_logging

    start_logging()
    process = SweepProcess(from_json(SweepPayload, text))
    del text  # megabytes, for a large grid
    process.run()


if __name__ == "__main__":
    main()
