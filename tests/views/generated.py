"""Run folders that a test writes itself, in place of a supervisor and its ranks."""

import json
import math
import os
import random
import socket
import time
from dataclasses import replace

import nblaunch
from nblaunch.metrics.aggregator import MetricsAggregator
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec, Target
from nblaunch.store.folder import new_run
from nblaunch.store.outputs import Output, append_output
from nblaunch.store.records import ENDED, Manifest, Series, Status, Summary
from nblaunch.store.sweep import SweepManifest, new_sweep
from nblaunch.system import locks
from nblaunch.system.files import append_line, size_of, write_record

HOSTILE = "<img src=x onerror=\"document.title='owned'\"></pre><script>alert(1)</script> $x$ &amp;"


def falling(name="loss", steps=300, pace=60, seed=0):
    noise = random.Random(seed)
    values = [0.1 + 2.2 * math.exp(-s / pace) * noise.uniform(0.85, 1.15) for s in range(steps)]
    return series(name, values)


def series(name, values):
    bad = next((step for step, value in enumerate(values) if not math.isfinite(value)), None)
    steps = list(range(len(values)))
    return Series(
        name=name, steps=steps, values=values, last=values[-1], first_bad_step=bad, thinned=False
    )


class Generated:
    """A running job. It holds the run folder's lock until `end`, as a supervisor does."""

    def __init__(
        self,
        name="train",
        *,
        nproc=2,
        nnodes=1,
        source="train()",
        options=None,
        sweep="",
        **planned,
    ):
        self.run = new_run()
        self.run.create()
        self.id = self.run.path.name
        self._lock = locks.acquire(self.run.lock_file)
        chosen = Options().updated({"nproc": nproc, **(options or {})})
        folder, world = os.getcwd(), nproc * nnodes
        plan = Plan(
            engine="torchrun",
            command=["torchrun", "--nproc-per-node", str(nproc), "train.py"],
            entry="cell",
            cwd=folder,
            nproc=nproc,
            nnodes=nnodes,
            world_size=world,
            dp=world,
            **{**chosen.numbers(), **planned},
        )
        target = Target(form="cell", entry="cell", source=source)
        manifest = Manifest(
            id=self.id,
            name=name,
            created=time.time(),
            host=socket.gethostname(),
            spec=Spec(target=target, folder=folder, options=chosen),
            plan=plan,
            sweep=sweep,
        )
        write_record(self.run.manifest_file, manifest)
        self._status, self._summary = Status(), Summary()
        self.status(state="running", started=time.time(), start="warm")
        for rank in range(world):
            self.start(rank, node=rank // nproc)

    @property
    def job(self):
        return nblaunch.attach(self.id)

    def start(self, rank, node=0, attempt=0, launch=0):
        place = {"host": f"node{node:03}", "node": node, "local_rank": 0}
        rest = {"pid": 0, "born": 0, "launch": launch, "log_offset": 0, "metrics_offset": 0}
        self.event(rank, "started", attempt=attempt, **place, **rest)

    def event(self, rank, kind, **fields):
        append_line(self.run.events(rank), {"event": kind, "time": time.time(), **fields})

    def print(self, rank, text):
        stream = f"rank-{rank}" if isinstance(rank, int) else rank
        with self.run.log(stream).open("ab") as log:
            log.write(text if isinstance(text, bytes) else f"{text}\n".encode())
        append_line(self.run.log_order, {"stream": stream, "size": size_of(self.run.log(stream))})

    def log(self, rank, rows, seconds=1.0):
        """Write what `log()` would, a dict for each step from 0, and summarize it."""
        with self.run.metrics(rank).open("w") as file:
            for step, values in enumerate(rows):
                when = self._status.started + step * seconds
                print(json.dumps({"step": step, "time": when, "values": values}), file=file)
        metrics = MetricsAggregator(self.run)
        metrics.advance(math.inf)
        self._summary = metrics.summary()
        self.summary()

    def display(self, rank, step, data, name=""):
        append_output(self.run, Output(rank, step, data, name))

    def status(self, **changes):
        self._status = replace(self._status, **changes)
        write_record(self.run.status_file, self._status)

    def summary(self, *series, **changes):
        if series:
            changes = {"series": series, "step": len(series[0].steps), **changes}
        self._summary = replace(self._summary, **changes)
        write_record(self.run.summary_file, self._summary)

    def end(self, state="succeeded", **changes):
        if self._status.state not in ENDED:
            self.summary(complete=True)
            self.status(state=state, ended=time.time(), **changes)
            self._lock.close()
        return self


class GeneratedSweep:
    """A running sweep, to which a test adds points."""

    def __init__(self, generate, keys, planned, name="search", **more):
        self._generate, self.folder, self.points = generate, new_sweep(), []
        self.folder.create()
        self.id = self.folder.path.name
        self._lock = locks.acquire(self.folder.lock_file)
        where = {"host": socket.gethostname(), "folder": os.getcwd(), "created": time.time()}
        manifest = SweepManifest(id=self.id, name=name, planned=planned, keys=keys, **where, **more)
        write_record(self.folder.manifest_file, manifest)
        write_record(self.folder.status_file, Status(state="running"))

    def add(self, state, losses=(), **values):
        title = " ".join(f"{key}={value}" for key, value in values.items())
        point = self._generate(f"train {title}", nproc=1, sweep=self.id)
        if losses:
            point.summary(series("loss", list(losses)))
        if state == "queued":
            point.run.events(0).unlink()
            point.status(state="queued", started=None)
        elif state == "pruned":
            point.end("stopped", detail="Pruned: it fell behind.")
        elif state != "running":
            point.end(state)
        append_line(self.folder.points_file, {"id": point.id, "values": values})
        self.points.append(point)
        return point

    def end(self, state="succeeded"):
        for point in self.points:
            point.end("stopped")
        write_record(self.folder.status_file, Status(state=state, ended=time.time()))
        self._lock.close()
