"""The panel's bar of the estimated memory, and what it says while it has none."""

from collections.abc import Sequence

from nblaunch.client.job import Job
from nblaunch.spec.estimate import Estimate
from nblaunch.store.timing import peak_memory
from nblaunch.system.files import read_record
from nblaunch.views import memory
from nblaunch.views.markup import Content, Html, fold, join, message, tag
from nblaunch.views.panel_estimates import MemoryState
from nblaunch.views.view import TICKER, SlotDrawer, Slots, View

_INVITATION = "Estimate runs your code on fake tensors as far as its second step, and takes no GPU."


class MemoryPane(View):
    """It is live while the panel works in its thread, and while the panel's job runs."""

    def __init__(self) -> None:
        self._state = MemoryState()
        self._job: Job | None = None
        super().__init__([SlotDrawer(self._draw_slots, 1.0)], {}, {})

    def show_state(self, state: MemoryState, job: Job | None) -> None:
        with self._lock:
            was_final, self._state, self._job = self._final, state, job
            self._redraw(everything=True)
            if was_final and not self._final and self.widget.polls:
                self.widget.send("live")  # so that the page asks for updates again
        TICKER.add(self)

    def jobs(self) -> Sequence[Job]:
        return [self._job] if self._job else []

    def source_code(self) -> str:
        return "Its cell"

    def static_content(self) -> tuple[Content, str]:
        known = self._state.known
        is_measured = known and known.basis == "measured"
        return (
            (memory.estimate_card(known.estimate), repr(known.estimate))
            if known and is_measured
            else (None, "")
        )

    def _settled(self) -> bool:
        return not self._state.is_busy and all(job.settled for job in self.jobs())

    def _draw_slots(self) -> Slots:
        work = self._state.work
        if work and work.search:
            head = memory.search_progress(work.search if work.activity else work.search.ended())
        else:
            activity = work.activity if work else ""
            head = join(
                self._estimate(), activity and tag("p", tag("span.state.running", activity))
            )
        return {
            "head": head,
            "notices": message("error", work.error) if work and work.error else "",
        }

    def _estimate(self) -> Html:
        if not (known := self._state.known):
            because = self._state.unknown_because
            text = f"{_INVITATION} {memory.REALLY_RUNS}"
            return join(because and tag("p", because), tag("p.muted", text))
        estimate, basis, measured = known.estimate, "", None
        if known.between:
            low, high = known.between
            basis = f"{known.basis} from batch sizes {low:,} and {high:,}"
            basis = basis if low < high else f"from another estimate of batch size {low:,}"
        elif (job := self._job) and read_record(job.run.estimate_file, Estimate) == estimate:
            measured = peak_memory(job.run)
        notes = memory.estimate_notes(estimate), tag("p.muted", memory.REALLY_RUNS)
        return join(
            memory.estimate_bar(estimate, basis, measured), fold("About this estimate", notes)
        )
