"""What must hold before any rank starts: Pythons and torches that agree, and a route."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from nblaunch.errors import LaunchError
from nblaunch.spec.problems import count
from nblaunch.spec.spec import Spec
from nblaunch.supervisor.ssh.host import Host, Unfit

_ELSE = "Use --python to name another."


@dataclass(frozen=True)
class Route:
    master_addr: str
    master_port: int
    addresses: list[str]  # each host's own, on its way to the master


def check_software(hosts: Sequence[Host], spec: Spec) -> None:
    version, first = "{}.{}".format(*sys.version_info), hosts[0]
    for host in hosts:
        facts = host.facts
        if spec.target.shipped and facts.version != version:
            message = f"{facts.python} is Python {facts.version}, and this is {version}."
            raise Unfit(
                host.name, message, f"A cell runs only on the version that sent it. {_ELSE}"
            )
        if spec.target.form == "shell":  # it may well activate an environment of its own
            continue
        if facts.torch is None:
            raise Unfit(host.name, f"{facts.python} has no torch.", f"Install it there. {_ELSE}")
        if _release(facts.torch) != _release(first.facts.torch) and not spec.options.no_check:
            message = f"It has torch {facts.torch}, and {first.name} has {first.facts.torch}."
            raise Unfit(host.name, message, "Install the same version on every host.")


def remarks(hosts: Sequence[Host], spec: Spec, too_large: Set[Path]) -> Iterator[str]:
    """Differences from this machine that the user did not ask for."""
    for host in hosts if too_large else ():
        if lacking := host.call("lacks", paths=sorted(map(str, too_large))):
            yield f"{host.name} has no {', '.join(lacking)}, and that is too large to send."
    if not spec.options.python:
        for host in hosts:
            if host.facts.python != sys.executable:
                yield f"{host.name} has no {sys.executable}, so it runs {host.facts.python}."
    ours = next((found.version for found in metadata.distributions(name="torch")), None)
    theirs = hosts[0].facts.torch
    if spec.target.shipped and ours and _release(ours) != _release(theirs):
        yield f"The hosts have torch {theirs}, and this notebook has {ours}."


def _release(version: str | None) -> list[str]:
    return (version or "").partition("+")[0].split(".")[:2]


def find_route(hosts: Sequence[Host], spec: Spec) -> Route:
    """An address of the first host that all reach. Its name here may be only an ssh alias."""
    master, token, chosen = hosts[0], os.urandom(8).hex(), spec.options.master_addr
    try:
        port = master.call("listen", port=spec.options.master_port, token=token)
    except LaunchError as error:
        raise Unfit(master.name, str(error)) from None

    def dial(host: Host, address: str) -> tuple[str, str]:
        try:
            own, theirs = host.call("dial", address=address, port=port, token=token)
        except LaunchError as error:
            raise Unfit(
                host.name,
                f"Cannot reach {master.name} at {address}, port {port}: {error}.",
                "Let the hosts reach each other on any port, or give --master-addr.",
            ) from None
        return own, theirs

    refusals = []
    for address in [chosen] if chosen else dict.fromkeys(master.facts.addresses):
        try:
            with ThreadPoolExecutor(len(hosts)) as pool:
                ends = list(pool.map(dial, hosts, [address] * len(hosts)))
        except Unfit as refusal:
            refusals.append(refusal)
        else:
            known_as = ends[-1][1]  # the master's own idea of its name may be 127.0.1.1
            return Route(chosen or known_as, port, [known_as, *(own for own, _ in ends[1:])])
    raise refusals[0]


def check_ranks(hosts: Sequence[Host]) -> None:
    """Each node has worked out the batch as if all were like itself."""
    first, *others = [host.call("ranks") for host in hosts]
    for host, ranks in zip(hosts[1:], others, strict=True):
        if ranks != first:
            own, theirs = (count(size or 1, f"{device} rank") for size, device in (ranks, first))
            message = f"It would run {own}, and {hosts[0].name} {theirs}."
            raise Unfit(host.name, message, "Choose with -n or --devices what all of them have.")
