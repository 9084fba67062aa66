"""What an engine is: a launcher's flags, read as a place for the ranks and edited to move them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from nblaunch.engines.flags import Parser
from nblaunch.spec.problems import Problem
from nblaunch.spec.settings import Arguments, Settings

SHARED_PORT = 29500  # where a launcher listens when it is given no port


class Engine(Settings):
    """Its keys are its parser's names for its flags, such as `nproc_per_node`."""

    title: ClassVar[str]
    elastic: ClassVar[bool] = False  # it takes a range of nodes
    size_keys: ClassVar[tuple[str, str]]  # the flags for the ranks and for the nodes
    options: ClassVar[Mapping[str, str]]  # our options that are one flag each, and those flags

    def __init__(
        self, parser: Parser, flags: Arguments, environ: Mapping[str, str], cwd: str
    ) -> None:
        super().__init__()
        self.parser, self.flags, self.environ, self.cwd = parser, flags, environ, cwd

    def get(self, key: str) -> Any:
        return self.flags.get(self.parser.spelling(key))

    def set(self, key: str, value: Any) -> None:
        self.note(self.label(key), self.get(key), value)
        self.flags.set(self.parser.spelling(key), value)

    def label(self, key: str) -> str:
        return self.flags.label(self.parser.spelling(key))

    def origin(self, key: str) -> str:
        """Where a value comes from, for a message."""
        return self.label(key)

    def whole(self, key: str) -> int | None:
        text = str(self.get(key)).strip()
        return int(text) if text.isdecimal() else None

    @abstractmethod
    def nnodes(self) -> str:
        """The number of nodes or a range of them, as typed."""

    @abstractmethod
    def nproc(self) -> str | None:
        """The ranks on each node: a number, `gpu`, `cpu` or `auto`. None is one for each GPU."""

    @abstractmethod
    def place(self, nproc: int, nnodes: int | str) -> None:
        """Start this many ranks on each of this many nodes."""

    def node_rank(self) -> int:
        return self.whole(self.options["node_rank"]) or 0

    def lacks_master(self) -> bool:
        """Whether several nodes would have no address to meet at."""
        return False

    def port(self) -> int | None:
        """The port that the flags fix. 0 if the launcher finds a free one by itself."""
        return self.whole(self.options["master_port"])

    def choose(self, option: str, value: Any) -> None:
        """Apply one of `options`."""
        self.set(self.options[option], value)

    def gpu_ids(self, visible: Sequence[str] = ()) -> list[str] | None:
        """The GPUs that the launcher takes, where its flags choose them."""
        return None

    def use_gpus(self, ids: Sequence[str]) -> None:
        """Take these GPUs, which are also all that CUDA_VISIBLE_DEVICES will show."""

    def finish(self, world: int | None, on_cpu: bool) -> dict[str, str]:
        """Make sure that all the ranks really start. Gives the variables that this needs."""
        return {}

    def alone_on_node(self, folder: str) -> dict[str, str]:
        """Leave the other nodes to their own launchers. Gives the files that this needs."""
        return {}

    def problems(self) -> Iterator[Problem]:
        return self.parser.check(self.flags, self.title)

    def separator(self, program: Sequence[str]) -> list[str]:
        """What must stand between the launcher's flags and the program."""
        return []
