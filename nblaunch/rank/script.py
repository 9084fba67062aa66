"""Runs a script with new values for its variables: `python script.py SCRIPT [argv]`.

The plan puts this file before a script only if an option goes to one of its variables.
"""


def main() -> None:
    # The imports are local, since this module's globals become the script's.
    import os
    import sys

    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    sys.path[0] = os.path.dirname(os.path.realpath(path))

    import ast
    from importlib.machinery import SourceFileLoader

    from nblaunch.compat import overlay
    from nblaunch.rank.hooks import variable_edits
    from nblaunch.shipping.running import clear_main

    overlay.install().before_running(path)
    loader, namespace = SourceFileLoader("__main__", path), globals()
    tree = variable_edits().edit_tree(ast.parse(loader.get_data(path), path), sys.argv[0])
    code = compile(tree, path, "exec", dont_inherit=True)
    clear_main()
    namespace.update(__file__=path, __loader__=loader, __cached__=None)
    exec(code, namespace)


if __name__ == "__main__":
    main()
