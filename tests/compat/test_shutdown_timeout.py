import os

import nblaunch
from tests.support import printed, write

STUBBORN = """
    import signal, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("waiting")
    time.sleep(999)
"""


def test_every_torchrun_takes_its_grace_period_from_the_variable():
    env = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"}
    job = nblaunch.launch(write("wait.py", STUBBORN), env=env, stop_grace=20, cold=True)
    printed(job, "waiting")
    job.stop()
    assert "Unable to shutdown process" in job.logs()


def test_torchrun_is_told_of_a_grace_period_that_is_longer_than_its_own():
    assert "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" not in os.environ
    script = write("say.py", "import os; print(os.environ['TORCH_ELASTIC_SHUTDOWN_TIMEOUT'])")
    assert nblaunch.launch(script, stop_grace="2m").check().logs(0) == "120\n"
