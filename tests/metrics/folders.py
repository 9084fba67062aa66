"""A run folder that a test writes as ranks would, and reads in every way that nblaunch does."""

import json
import os
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from nblaunch.metrics.aggregator import MetricsAggregator, all_points
from nblaunch.metrics.exact import ExactMetrics
from nblaunch.spec.options import Options
from nblaunch.store.events import Noticed, RankEvents
from nblaunch.store.folder import RunFolder
from nblaunch.system.files import append_line, size_of


class Job:
    def __init__(self, run):
        self.run = run
        self.start()

    @classmethod
    def create(cls):
        run = RunFolder(Path("runs", os.urandom(4).hex()).absolute())
        run.create()
        return cls(run)

    def start(self, launch=0, attempt=0):
        for rank in (0, 1):
            place = {"pid": 1, "born": 0, "host": "a", "node": 0, "local_rank": rank}
            offsets = {
                "log_offset": size_of(self.run.log(f"rank-{rank}")),
                "metrics_offset": size_of(self.run.metrics(rank)),
            }
            self.report("started", rank, launch=launch, attempt=attempt, **place, **offsets)

    def report(self, event, rank=0, **fields):
        append_line(self.run.events(rank), {"event": event, "time": 0, **fields})

    def log(self, points, rank=0, name="loss"):
        self.log_all([(step, {name: value}) for step, value in points.items()], rank)

    def log_all(self, records, rank=0):
        with self.run.metrics(rank).open("a") as file:
            for step, values in records:
                print(json.dumps({"step": step, "time": 9 + step / 4, "values": values}), file=file)

    def print(self, text, stream="rank-0"):
        with self.run.log(stream).open("a", newline="") as file:
            file.write(text)

    def write_events(self, tag, points):
        writer = EventFileWriter(str(self.run.path / "tb"))
        for step, value in points:
            summary = Summary(value=[{"tag": tag, "simple_value": value}])
            writer.add_event(Event(step=step, summary=summary))
        writer.close()
        self.report("tensorboard", path=str(next((self.run.path / "tb").iterdir())))

    def summary(self, **options):
        aggregator = MetricsAggregator(self.run, **options)
        aggregator.finish()
        return aggregator.summary(complete=True)

    def points(self):
        """Every point, which for a short run the summary must have too, as the exact curves do."""
        points = all_points(self.run)
        assert charted(self.summary()) == points
        exact = ExactMetrics(self.run, Options(), 0, points)
        exact.advance(ended=True)
        for name, expected in points.items():
            steps, values, _ = exact.curve(name)
            assert dict(zip(steps.tolist(), values.tolist(), strict=True)) == expected
        return points

    def notices(self):
        events = RankEvents(self.run).refresh().every(Noticed)
        return [(event.kind, event.message) for _, event in events]


def charted(summary):
    return {s.name: dict(zip(s.steps, s.values, strict=True)) for s in summary.series}
