import os
import subprocess
import sys

from tests.support import write


def test_an_installed_package_can_add_a_dialect(folder):
    write("mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
    write("mine-1.dist-info/entry_points.txt", "[nblaunch.dialects]\nmine = mine:MINE\n")
    write(
        "mine.py",
        """
        from nblaunch.dialects.dialect import Dialect, number
        MINE = Dialect(name="mine", marks=("--eta",), fields=number("lr", "--eta"))
        """,
    )
    code = "import nblaunch; print(*nblaunch.plan('mine.py --eta 1', lr=2).changes)"
    environ = {**os.environ, "PYTHONPATH": str(folder), "PYTHONUTF8": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environ)
    assert output.decode() == "--eta: 1 → 2.0\n"
