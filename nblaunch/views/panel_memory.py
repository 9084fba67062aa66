"""Gives a panel the choices that were last made in its cell, and finds that cell's jobs."""

import contextlib
import hashlib
import itertools
from dataclasses import replace

from IPython import get_ipython

from nblaunch.client.job import Job
from nblaunch.client.submission import Submission
from nblaunch.compat import colab
from nblaunch.errors import OptionError
from nblaunch.spec import variables
from nblaunch.spec.choices import choices_between, option_texts, with_choices, without_secrets
from nblaunch.spec.options import Options
from nblaunch.store.folder import all_runs
from nblaunch.store.panels import PANELS, SavedPanel
from nblaunch.system.disk_errors import explain
from nblaunch.views.form import PanelForm

MAX_JOBS = 8
_MAX_LINEAGES = 50


class PanelMemory:
    """Outside IPython there is no cell, and so nothing is saved."""

    def __init__(self, submission: Submission) -> None:
        shell, spec = get_ipython(), submission.spec
        cell_id = colab.cell_id(getattr(shell, "parent_header", {}))
        cell = cell_id or (submission.lineage, spec.options.name)
        same = ascii((spec.folder, cell, spec.target.entry))  # one cell may show several panels
        self.key = hashlib.sha256(same.encode()).hexdigest()[:16] if shell else ""
        self.error = ""  # why the choices could not be saved
        self._saved = PANELS.load(self.key) if self.key else SavedPanel()
        self._lineages = (*dict.fromkeys([submission.lineage, *self._saved.lineages]),)
        self._own: dict[str, str] = {}

    def restore(self, form: PanelForm) -> None:
        """A value that the cell has changed since then wins, and unsets what contradicts it."""
        line, then = option_texts(form.own), self._saved.own
        self._own = without_secrets(form.program_values() | line)
        edited = {key for key in then | self._own if then.get(key) != self._own.get(key)}
        kept = {key: text for key, text in self._saved.choices.items() if key not in edited}
        newer = {key: line[key] for key in edited & line.keys() if "." not in key}
        if kept:
            with contextlib.suppress(OptionError):  # another release has saved them
                form.start_from(with_choices(form.own, kept).changed(newer))

    def save(self, own: Options, chosen: Options) -> None:
        saved = replace(
            self._saved,
            choices=without_secrets(choices_between(own, chosen)),
            own=self._own,
            lineages=self._lineages[:_MAX_LINEAGES],
        )
        if self.key and saved != self._saved:
            try:
                PANELS.save(self.key, saved)
                self._saved, self.error = saved, ""
            except OSError as error:
                self.error = explain(error)

    def jobs(self) -> list[Job]:
        """The newest first. A script that only waits for its panel is not among them."""
        same = (j for j in Job.open_all(all_runs()[::-1]) if j.manifest.lineage in self._lineages)
        launched = (job for job in same if variables.HOLD not in job.manifest.plan.env)
        newest = itertools.islice(launched, 2 * MAX_JOBS)  # ids give the order to the second
        return sorted(newest, key=lambda job: job.manifest.created, reverse=True)[:MAX_JOBS]
