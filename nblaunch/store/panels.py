"""What the panel of one cell remembers, in NBLAUNCH_HOME/panels."""

from dataclasses import dataclass, field

from nblaunch.store.records import FORMAT
from nblaunch.store.remembered import Remembered


@dataclass(frozen=True, kw_only=True)
class SavedPanel:
    format: int = FORMAT
    choices: dict[str, str | None] = field(default_factory=dict)  # as in spec/choices.py
    own: dict[str, str] = field(default_factory=dict)  # the cell's values at the time
    lineages: tuple[str, ...] = ()  # of the cell's jobs


PANELS = Remembered("panels", SavedPanel)
