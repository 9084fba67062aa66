"""DeepSpeed's own launcher, which takes its nodes from a hostfile."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from nblaunch.engines.engine import Engine
from nblaunch.spec.problems import Problem, error

_DEFAULT_HOSTFILE = "/job/hostfile"
_HOST = re.compile(r"^\s*([^#\s]\S*)\s+slots=(\d+)", re.MULTILINE)


class DeepSpeed(Engine):
    title = "deepspeed"
    size_keys = ("num_gpus", "num_nodes")
    options: ClassVar[Mapping[str, str]] = {
        "node_rank": "node_rank",
        "master_addr": "master_addr",
        "master_port": "master_port",
    }

    def _hostfile(self) -> dict[str, int]:
        path = Path(self.cwd, os.path.expanduser(str(self.get("hostfile") or _DEFAULT_HOSTFILE)))
        with contextlib.suppress(OSError):
            if path.is_file():
                text = path.read_text(errors="replace")
                return {host: int(slots) for host, slots in _HOST.findall(text)}
        return {}

    def _filter(self, key: str) -> dict[str, list[str]]:
        """`a:0,1@b` as hosts and their slots."""
        parts = (part.partition(":") for part in str(self.get(key) or "").split("@") if part)
        return {host: slots.split(",") if slots else [] for host, _, slots in parts}

    def _slots(self) -> list[int | None]:
        """The ranks on each node; None where that is all of this machine's GPUs."""
        pool: dict[str, int | None] = {**self._hostfile()} or {"localhost": None}
        if included := self._filter("include"):
            pool = {host: len(slots) or pool.get(host) for host, slots in included.items()}
        for host, slots in self._filter("exclude").items():
            if not slots:
                pool.pop(host, None)
            elif size := pool.get(host):
                pool[host] = size - len(slots)
        return [self.whole("num_gpus") or size for size in pool.values()] or [None]

    def nnodes(self) -> str:
        return str(self.whole("num_nodes") or len(self._slots()))

    def nproc(self) -> str | None:
        slots = self._slots()[0]
        return None if slots is None else str(slots)

    def place(self, nproc: int, nnodes: int | str) -> None:
        nodes, included = int(str(nnodes).partition(":")[0]), self._filter("include")
        if len(included) == nodes and all(len(slots) >= nproc for slots in included.values()):
            hosts = (f"{host}:{','.join(slots[:nproc])}" for host, slots in included.items())
            self.set("include", "@".join(hosts))
            return
        self.set("include", None)
        self.set("exclude", None)
        if str(nodes) != self.nnodes():
            self.set("num_nodes", nodes)
        self.set("num_gpus", nproc)

    def gpu_ids(self, visible: Sequence[str] = ()) -> list[str] | None:
        """With any of these flags it sets CUDA_VISIBLE_DEVICES itself."""
        if slots := next(iter(self._filter("include").values()), None):
            return slots
        if excluded := self._filter("exclude").get("localhost"):
            return [gpu for gpu in visible if gpu not in excluded] or None
        return [str(index) for index in range(self.whole("num_gpus") or 0)] or None

    def use_gpus(self, ids: Sequence[str]) -> None:
        if not self._hostfile() and self.nnodes() == "1" and self.gpu_ids() != list(ids):
            for key in ("num_gpus", "num_nodes", "exclude"):
                self.set(key, None)
            self.set("include", f"localhost:{','.join(ids)}")

    def finish(self, world: int | None, on_cpu: bool) -> dict[str, str]:
        if not on_cpu or self._hostfile():
            return {}
        # It counts a CPU as one device for each NUMA node, and refuses slots beyond that count.
        slots = [int(slot) + 1 for slot in self.gpu_ids() or () if slot.isdecimal()]
        return {"LOCAL_SIZE": str(max([*slots, world or 1])), "CUDA_VISIBLE_DEVICES": ""}

    def alone_on_node(self, folder: str) -> dict[str, str]:
        """Even then it counts the nodes in a hostfile, though it uses none of their names."""
        self.set("no_ssh", True)
        nodes, slots = int(self.nnodes()), self.nproc() or 1
        if len(self._hostfile()) >= nodes:
            return {}
        self.set("hostfile", path := os.path.join(folder, "hostfile"))
        return {path: "".join(f"node-{node} slots={slots}\n" for node in range(nodes))}

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        sized = self.whole("num_gpus") is not None or self.whole("num_nodes") is not None
        if sized and self.find("include", "exclude"):
            yield error("deepspeed takes --num_gpus and --num_nodes, or a filter. Keep one kind.")
        if len(set(self._slots()[: int(self.nnodes())])) > 1:
            message = "The hosts have different numbers of slots, so the batch cannot be checked."
            yield error(f"{message} Use -n, or --no-check.", "nproc")
