"""The commands of `nblaunch`, apart from `run` and `doctor`, which read their own lines."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Sequence

from nblaunch import __version__
from nblaunch.cli.run import as_json, report, run
from nblaunch.client import cleaning, following, listing
from nblaunch.client.job import Job
from nblaunch.client.sweeps import Sweep
from nblaunch.errors import LaunchError
from nblaunch.spec import values
from nblaunch.spec.problems import count
from nblaunch.spec.sizes import format_size
from nblaunch.store import disk
from nblaunch.system.waiting import wait_until


def dispatch(argv: Sequence[str]) -> int:
    if argv and argv[0] == "run":
        return run(argv[1:])
    args = _parser().parse_args(argv)
    return args.action(args) or 0


def _ls(args: argparse.Namespace) -> None:
    """List this folder's jobs."""
    jobs = listing.jobs(args.all)
    for reason in jobs.unreadable:
        _remark(reason)
    if args.json:
        usages = disk.usages(job.run for job in jobs)
        print(json.dumps([as_json(job) | usages[job.run].to_json() for job in jobs]))
    elif not jobs:
        print("No jobs." if args.all else "No jobs from this folder. --all lists every folder's.")
    else:
        _print_table(jobs)
        _remark(disk.describe_total([job.run for job in jobs]))


def _print_table(jobs: listing.JobList) -> None:
    """A sweep has a row too, and its points follow it."""
    row = "{:<23}{:<11}{:<7}{:<16}{:>10}{:>10}  {}".format
    print(row("ID", "STATE", "RANKS", "LAUNCHED", "SIZE", "SHARED", "NAME"))
    usages = disk.usages(job.run for job in jobs)
    for top in jobs.top_level():
        if isinstance(top, Sweep):
            name = f"{top.name} (a sweep of {count(top.planned, 'point')})"
            print(row(top.id, top.state, "-", _launched(top), "-", "-", name))
        for job in top if isinstance(top, Sweep) else [top]:
            if usage := usages.get(job.run):  # a search may have added it just now
                sizes = format_size(usage.size), format_size(usage.shared) if usage.shared else "-"
                name, ranks = "  " * (job is not top) + job.name, job.plan.world_size or "-"
                print(row(job.id, job.shown_state, ranks, _launched(job), *sizes, name))


def _launched(subject: Job | Sweep) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(subject.manifest.created))


def _logs(args: argparse.Namespace) -> None:
    """Print a job's output, or that of each point of a sweep."""
    if not args.job and not listing.jobs():
        raise LaunchError("No job was launched from this folder. Name one: nblaunch logs JOB.")
    subject = listing.attach(args.job) if args.job else listing.jobs()[0]
    if not isinstance(subject, Sweep):
        _print_logs(subject, args)
        return
    printed = 0
    while printed < len(subject) or (args.follow and _gets_more(subject, printed)):
        job, printed = subject[printed], printed + 1
        if args.follow or job.run.streams():
            print(f"==> {job.name} ({job.id}) <==", flush=True)
            _print_logs(job, args)
    status = subject.status()
    for text in (*status.notes, f"{subject.name} ({subject.id}) {status.state}. {status.detail}"):
        _remark(text.rstrip())


def _print_logs(job: Job, args: argparse.Namespace) -> None:
    if args.follow:
        following.echo(job, args.rank)
        report(job)
    else:
        print(job.logs(args.rank, args.tail), end="")


def _gets_more(sweep: Sweep, known: int) -> bool:
    wait_until(lambda: sweep.ended or len(sweep) > known)
    return len(sweep) > known


def _stop(args: argparse.Namespace) -> None:
    """Stop jobs or sweeps, and wait until their processes are gone."""
    subjects = [listing.attach(name) for name in args.jobs]
    for subject in subjects:
        subject.request_stop()
    for subject in subjects:
        subject.stop()
        print(f"{subject.name} ({subject.id}) {subject.state}")


def _export(args: argparse.Namespace) -> None:
    """Write a folder whose run.sh repeats a job."""
    if isinstance(job := listing.attach(args.job), Sweep):
        best = f" The best is {point.id}." if (point := job.best) else ""
        raise LaunchError(f"{job.name} is a sweep. Export one of its points.{best}")
    print(job.export(args.path))


def _clean(args: argparse.Namespace) -> int:
    """Delete ended jobs' run folders, and the data that only they had. Output folders stay."""
    done = cleaning.clean(args.jobs, args.all, args.older_than)
    print(f"Deleted {count(done.deleted, 'run folder')}, and kept {done.kept}.")
    for text in (f"Freed {format_size(done.freed)}.", *done.notes, *done.errors):
        _remark(text)
    return 2 if done.errors else 0


def _remark(text: str) -> None:
    """Not on stdout, which scripts read."""
    sys.stdout.flush()
    print(f"nblaunch: {text}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nblaunch", description="Start and follow training jobs.")
    parser.add_argument("--version", action="version", version=f"nblaunch {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="Launch a script, a module or a command.")
    commands.add_parser("doctor", help="Test this installation with real jobs.")

    def command(action: Callable[[argparse.Namespace], object]) -> argparse.ArgumentParser:
        name, text = action.__name__.lstrip("_"), action.__doc__
        added = commands.add_parser(name, help=text, description=text)
        added.set_defaults(action=action)
        return added

    def duration(text: str) -> float:
        return float(values.DURATION.read(text))

    def lines(text: str) -> int:
        return values.parse_int(text)

    ls, logs, stop, export, clean = map(command, (_ls, _logs, _stop, _export, _clean))
    for each in (ls, clean):
        each.add_argument("-a", "--all", action="store_true", help="the jobs of every folder")
    ls.add_argument("--json", action="store_true", help="print a JSON list")
    logs.add_argument("job", nargs="?", help="a name or an id; default: this folder's newest")
    logs.add_argument("--rank", type=int, help="only this rank")
    extent = logs.add_mutually_exclusive_group()
    extent.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    extent.add_argument("--tail", type=lines, metavar="N", help="only the last N lines")
    stop.add_argument("jobs", nargs="+", metavar="job", help="a name or an id")
    export.add_argument("job", help="a name or an id")
    export.add_argument("path", help="a new or empty folder")
    clean.add_argument("jobs", nargs="*", metavar="job", help="default: this folder's")
    clean.add_argument("--older-than", type=duration, default=0, metavar="TIME", help="such as 7d")
    return parser
