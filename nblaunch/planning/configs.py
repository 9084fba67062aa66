"""A launch's config files: finding and reading them, and pointing it at changed copies."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from nblaunch.dialects import accelerate, deepspeed
from nblaunch.dialects.dialect import DEEPSPEED_FLAGS, Dialect
from nblaunch.dialects.documents import LARGEST, Document
from nblaunch.dialects.sources import BATCH, Source
from nblaunch.dialects.trainer import TRAINER
from nblaunch.engines.accelerate import Accelerate, default_config
from nblaunch.errors import LaunchError
from nblaunch.planning.command import Command
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Change
from nblaunch.spec.problems import Problem, error, warning
from nblaunch.spec.settings import Settings

_ACCELERATE_KEYS = (accelerate.MODE, "compute_environment", "num_processes", "mixed_precision")


class Files:
    """Reads each file once. One that cannot be read becomes a problem."""

    def __init__(self, cwd: str, elsewhere: bool) -> None:
        self._cwd, self._elsewhere = cwd, elsewhere
        self._read: dict[str, Document | None] = {}
        self.problems: list[Problem] = []

    def path(self, name: str) -> str:
        return os.path.join(self._cwd, os.path.expanduser(name))

    def open(self, name: str) -> Document | None:
        path = self.path(name)
        if path not in self._read:
            self._read[path] = None
            try:
                with open(path, "rb") as file:
                    self._read[path] = Document(name, file.read(LARGEST + 1))
            except OSError as cause:
                message = f"Cannot read the config file {path}: {cause.strerror}. Check the path."
                self.problems.append(
                    (warning if self._elsewhere else error)(message, "config_file")
                )
            except LaunchError as cause:
                self.problems.append(error(str(cause), "config_file"))
        return self._read[path]

    def kind(self, name: str | None) -> str | None:
        """Whose file `--config-file` names: "accelerate" or "deepspeed"."""
        if name is None or (document := self.open(name)) is None:
            return None
        if document.find(*_ACCELERATE_KEYS):
            return "accelerate"
        if document.find(*deepspeed.KEYS):
            document.portable &= document.is_json
            document.is_json = True
            return "deepspeed"
        message = f"{name} is neither an Accelerate config (it has no {accelerate.MODE}) nor"
        self.problems.append(error(f"{message} a DeepSpeed one. Check the path.", "config_file"))
        return None


class Configs:
    """The sources of a command's numbers, as its flags now name them."""

    def __init__(
        self, command: Command, dialect: Dialect | None, files: Files, options: Options
    ) -> None:
        self._command, self._dialect, self._files = command, dialect, files
        self._accelerate = command.engine if isinstance(command.engine, Accelerate) else None
        self._loose: str | None = None  # a DeepSpeed file that only `config()` hands on
        self._yaml: Document | None = None
        kind = files.kind(options.config_file)
        self._open_yaml(options.config_file if kind == "accelerate" else None, options)
        if kind == "deepspeed" and options.config_file:
            self._use_deepspeed(options.config_file)
        if (config := self.deepspeed()) and self._by_launcher():
            # Accelerate takes a missing accumulation for 1, where DeepSpeed would derive it.
            config.data.setdefault(deepspeed.ACCUMULATION, 1)

    def _open_yaml(self, chosen: str | None, options: Options) -> None:
        if (engine := self._accelerate) is None:
            if chosen:
                message = (
                    f"{chosen} is Accelerate's, and {self._command.engine.title} cannot use it."
                )
                self._files.problems.append(
                    error(f"{message} Use accelerate launch.", "config_file")
                )
            return
        if chosen:
            engine.set("config_file", chosen)
        name = engine.get("config_file")
        one_cpu = engine.on("cpu") and (options.nproc or engine.whole("num_processes") or 1) == 1
        if name is None and not one_cpu and os.path.isfile(default_config(engine.environ)):
            name = default_config(engine.environ)
        if isinstance(name, str) and (yaml := self._files.open(name)):
            self._yaml = yaml
            engine.use_yaml(yaml)

    def _use_deepspeed(self, name: str) -> None:
        arguments, dialect = self._command.arguments, self._dialect
        if key := self._program_key() or (dialect is TRAINER and TRAINER.deepspeed[0]):
            arguments.set(key, name)
        elif self._accelerate:
            self._accelerate.set(accelerate.MODE, "DEEPSPEED")
            self._accelerate.set(accelerate.FILE, name)
        else:
            self._loose = name

    def _program_key(self) -> str | None:
        arguments = self._command.arguments
        for key in self._dialect.deepspeed if self._dialect else DEEPSPEED_FLAGS:
            name = arguments.get(key)
            bare = self._dialect is not TRAINER and key == "--deepspeed"  # it may be a switch
            if isinstance(name, str) and (name.endswith(".json") or not bare) and "{" not in name:
                return key
        return None

    def _by_launcher(self) -> bool:
        engine = self._accelerate
        named = (
            engine and engine.get(accelerate.MODE) == "DEEPSPEED" and engine.get(accelerate.FILE)
        )
        return isinstance(named, str) and named != "none" and self._program_key() is None

    def _deepspeed_flag(self) -> tuple[Settings, str] | None:
        if key := self._program_key():
            return self._command.arguments, key
        return (self._command.engine, accelerate.FILE) if self._by_launcher() else None

    def deepspeed(self) -> Document | None:
        flag = self._deepspeed_flag()
        name = flag[0].get(flag[1]) if flag else self._loose
        return self._files.open(name) if name else None

    @property
    def loose(self) -> bool:
        return self._loose is not None

    def sources(self) -> list[Source]:
        found, config, trainer = [], self.deepspeed(), self._dialect is TRAINER
        if dialect := self._dialect:
            shared = trainer and (config or self.mode() == "DEEPSPEED")
            insists = (*BATCH, "lr", "warmup", "steps", "precision") if shared else ()
            title = "Trainer" if trainer else "The program"
            found.append(Source(title, dialect, self._command.arguments, insists=insists))
        if engine := self._accelerate:
            yields = ("precision", "strategy")
            found.append(Source(engine.title, accelerate.ACCELERATE, engine, yields))
        if config:
            # Under plain Accelerate the program's loader and loop decide these, whatever it says.
            own = () if trainer else ("steps", "batch_size") if self._by_launcher() else ("steps",)
            found.append(Source(config.name, deepspeed.DEEPSPEED, config, own))
        return found

    def mode(self) -> str | None:
        """Accelerate's `distributed_type`, under that launcher."""
        return self._accelerate.get(accelerate.MODE) if self._accelerate else None

    def _in_use(self) -> Iterator[tuple[Document, tuple[Settings, str] | None]]:
        if self._yaml:
            yield self._yaml, (self._command.engine, "config_file")
        if config := self.deepspeed():
            yield config, self._deepspeed_flag()

    def changes(self) -> list[Change]:
        return [change for document, _ in self._in_use() for change in document.changes]

    def copy(self, folder: Path) -> tuple[dict[str, str], str | None]:
        """Use copies of the files that were changed, or that a strict reader would reject.

        Gives the copies, and the path of the DeepSpeed file. Nothing can be read after this.
        """
        copies, path = {}, None
        for document, flag in list(self._in_use()):
            place = self._files.path(document.name)
            if document.changes or not document.portable:
                whose = "accelerate" if document is self._yaml else "deepspeed"
                stem, suffix = Path(document.name).stem, ".json" if document.is_json else ".yaml"
                place = str(folder / f"{stem}{suffix}")
                place = str(folder / f"{whose}{suffix}") if place in copies else place
                copies[place] = document.text()
                if flag:
                    flag[0].set(flag[1], place)
            path = None if document is self._yaml else place
        return copies, path
