"""Small programs for real ranks."""

# Every rank joins a group, says so, and then waits for a file named "go".
WAITS = """
import os, time
import torch.distributed as dist

dist.init_process_group("gloo")
print("ready")
while not os.path.exists("go"):
    time.sleep(0.02)
dist.barrier()
print("done")
"""

# A rank and its detached grandchild both ignore SIGTERM. The grandchild holds a lock, as a
# loader's worker holds GPU memory.
CLINGS = """
import fcntl, os, signal, time

signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
    lock = open(f"lock-{os.environ['RANK']}", "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    print("ready")
time.sleep(600)
"""

SUMS = """
import sys
import torch, torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(float(sys.argv[1]))
dist.all_reduce(total)
print("sum", total.item())
"""
