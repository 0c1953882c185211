"""The live view of a run, on standard error."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from dppfl.agents.base import Note
from dppfl.protocol.contract.state import RoundRecord, State
from dppfl.report.summary import RoundSummary
from dppfl.report.words import Measure, plural, some_of
from dppfl.schemas.wire.phases import STAGES, Stage

_NAMES_SHOWN = 6


def _some_names(names: Iterable[str]) -> str:
    return some_of(sorted(names, key=lambda name: (len(name), name)), _NAMES_SHOWN)


def _groups(groups: Iterable[tuple[str, ...]]) -> str:
    sizes = Counter(map(len, groups))
    nouns = ((3, "triple"), (2, "pair"))
    return " + ".join(plural(sizes[size], noun) for size, noun in nouns if sizes[size])


def _headline(summary: RoundSummary, measure: Measure, seconds: float) -> Text:
    parts = [f"{summary.turnout} clients"]
    if not summary.committed:
        parts = [summary.skip_reason.words if summary.skip_reason else "by the operator"]
    elif summary.groups:
        parts.append(_groups(summary.groups[0]))
    parts += summary.scores(measure)
    return Text.assemble(
        (f"Round {summary.round} ", "bold"),
        (summary.outcome, "green" if summary.committed else "yellow"),
        f": {', '.join(parts)}, {seconds:.2f} s",
    )


def _details(summary: RoundSummary) -> Iterable[tuple[str, str]]:
    by_reason = defaultdict(list)
    for name, reason in summary.dropped.items():
        by_reason[reason.words].append(name)
    for words, names in sorted(by_reason.items()):
        yield f"dropped, {words}: {_some_names(names)}", "yellow"
    for wave, groups in enumerate(summary.groups[1:], 1):
        names = [name for group in groups for name in group]
        yield f"regrouping (wave {wave}): {_some_names(names)} as {_groups(groups)}", "cyan"
    if summary.capped:
        yield f"weight capped at half the total: {_some_names(summary.capped)}", "cyan"
    if summary.recovered_sums:
        lost = _some_names(summary.lost_members) or "a member"
        sums = plural(summary.recovered_sums, "mask sum")
        yield f"committee recovery: {lost} timed out; the next holder published {sums}", "magenta"
    if summary.unconfirmed_sums:
        yield f"{plural(summary.unconfirmed_sums, 'mask sum')} with one signer only", "magenta"


class Progress:
    def __init__(self, *, shown: bool) -> None:
        self.console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self.last_failure: str | None = None
        self.last_error: BaseException | None = None
        self._shown = shown
        self._details_shown: set[object] = set()
        self._state: State | None = None
        self._awaited: Callable[[], list[str]] = list
        self._spinner = Spinner("dots")
        self._live = Live(
            console=self.console, get_renderable=self._status, transient=True, redirect_stdout=False
        )

    def say(self, line: str | Text, style: str = "") -> None:
        if self._shown:
            self.console.print(line, style=style)

    def warn(self, message: str) -> None:
        self.console.print(f"Warning: {message}", style="yellow")

    def began(self, state: State, awaited: Callable[[], list[str]]) -> None:
        self._state, self._awaited = state, awaited
        rules = state.rules
        self.say(
            f"{len(state.clients)} clients, a {rules.threshold}-of-{rules.members} committee,"
            f" {state.layout.parameters:,} parameters."
        )
        self.say(f"Federation {state.charter.federation.hex()}", "dim")
        if state.round.number > 1 or state.round.stage is not Stage.OPENING:
            self.say(f"Resuming at round {state.round.number}.")
        if self._shown and self.console.is_terminal:
            self._live.start()

    def stop(self) -> None:
        self._live.stop()

    def moved(self, state: State) -> None:
        self._state = state

    def closed(self, record: RoundRecord, seconds: float, state: State) -> None:
        self._details_shown = set(list(self._details_shown)[-100:])
        if self._shown:
            summary = RoundSummary.of(record, state)
            self.say(_headline(summary, Measure.of(state.charter), seconds))
            for line, style in _details(summary):
                self.say(f"    {line}", style)
            before = self._state.model_digest if self._state else None
            if summary.counted and record.model == before:
                self.say("    no weight moved", "yellow")

    def noted(self, agent: str, note: Note) -> None:
        """One process holds every client's own log. A fault that they share is shown once."""
        detail = str(note.fields.get("detail", "")).strip()
        self.last_failure, self.last_error = f"{agent}: {detail}", note.error
        if detail not in self._details_shown:
            self._details_shown.add(detail)
            self.console.print(f"{agent} is {note.message}: {detail}", style="red")

    def _status(self) -> Spinner:
        if state := self._state:
            phase = STAGES[state.round.stage].activity
            if state.round.wave and state.round.stage is Stage.UPLOAD:
                phase += f", wave {state.round.wave}"
            done = f"{state.standing.committed} of {state.standing.rounds} committed"
            awaited = _some_names(self._awaited())
            line = f"Round {state.round.number} ({done}): {phase}"
            self._spinner.update(text=Text(line + (f"; awaiting {awaited}" if awaited else "")))
        return self._spinner
