"""What can be read from a program without running it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class CodeFacts:
    """A job saves those of a cell or a function, as a rerun has no kernel to look at."""

    reads_config: bool = False
    from_config: tuple[str, ...] = ()  # the attributes and methods of `config()` that it uses
    # The attributes that it reads with no test for None; "scheduler" if that is given no length.
    needs: tuple[str, ...] = ()
    words: tuple[str, ...] = ()  # those that it has, of the few that show how it trains
    # The literals that an option or `--set` can change. One that is not to be shown is None.
    variables: dict[str, Any] = field(default_factory=dict)
    keywords: dict[str, bool] = field(default_factory=dict)  # whether of its own functions alone
    own: dict[str, Any] = field(default_factory=dict)  # its values for options
    modules: tuple[str, ...] = ()  # that it imports, and whose source may show more
    fingerprints: tuple[str, ...] = ()  # of the secrets in its text and in the values that it reads
