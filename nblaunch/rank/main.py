"""What the launcher runs for a cell or a function: `python -m nblaunch.rank.main CODE [argv]`."""


def main() -> None:
    # The imports are local, since this module's globals become the cell's.
    import sys
    from pathlib import Path

    from nblaunch.rank.shipped import run_code
    from nblaunch.shipping.running import clear_main

    code, *argv = sys.argv[1:]
    clear_main()
    if not run_code(Path(code).absolute(), argv):
        sys.exit(1)


if __name__ == "__main__":
    main()
