"""The live view of a run, on standard error."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from dppfl.agents.base import Note
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import RoundRecord
from dppfl.protocol.model.encoding import fields_allowed
from dppfl.report import round_words
from dppfl.report.crowds import price_of_the_crowd
from dppfl.report.summary import RoundSummary
from dppfl.report.words import Measure, plural, some_names
from dppfl.schemas.wire.phases import STAGES, Stage
from dppfl.schemas.wire.reasons import DropReason
from dppfl.schemas.wire.rules import Rules

_WAITS_SHOWN = 4


def _groups(groups: Iterable[tuple[str, ...]]) -> str:
    sizes = Counter(map(len, groups))
    nouns = ((3, "triple"), (2, "pair"))
    return " + ".join(plural(sizes[size], noun) for size, noun in nouns if sizes[size])


def _headline(summary: RoundSummary, measure: Measure, seconds: float) -> Text:
    parts = [f"{summary.turnout} clients"]
    if summary.cause:
        parts = [summary.cause]
    elif summary.counted:
        parts.append(_groups(summary.counted_groups))
    parts += summary.scores(measure)
    return Text.assemble(
        (f"Round {summary.round} ", "bold"),
        (summary.outcome, "green" if summary.committed else "yellow"),
        f": {', '.join(parts)}, {seconds:.2f} s",
    )


def _details(summary: RoundSummary, rules: Rules) -> Iterable[tuple[str, str]]:
    if summary.failure:
        yield f"{round_words.FAILURES[summary.failure]}; the model stays as it was", "red"
    for line in round_words.cheats(summary):
        yield line, "red"
    by_reason, told = defaultdict(list), summary.sat_out_for.keys() | summary.cheats.keys()
    for name, reason in summary.dropped.items():
        if name not in told and reason is not DropReason.OUTLIER:
            by_reason[round_words.BRIEFLY.get(reason, reason.words)].append(name)
    for words, names in sorted(by_reason.items()):
        yield f"dropped, {words}: {some_names(names)}", "yellow"
    for line in round_words.lengths(summary, rules):
        yield line, "yellow"
    for line in round_words.sat_out(summary, rules, _WAITS_SHOWN):
        yield line, "cyan"
    for wave, groups in enumerate(summary.groups[1:], 1):
        names = [name for group in groups for name in group]
        yield f"regrouping (wave {wave}): {some_names(names)} as {_groups(groups)}", "cyan"
    if summary.capped:
        yield f"weight capped at half the total: {some_names(summary.capped)}", "cyan"
    if summary.recovered_sums:
        lost = some_names(summary.lost_members) or "a member"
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
        self._field_bits: int | None = None  # Of the last round that had uploads.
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
        self._field_bits = fields_allowed(rules, state.layout)[0].bits
        self.say(price_of_the_crowd(state))
        self.say(round_words.proofs_in(state))
        self.say(f"Federation {state.charter.federation.hex()}", "dim")
        if state.round.number > 1 or state.round.stage is not Stage.OPENING:
            self.say(f"Resuming at round {state.round.number}.")
        if self._shown and self.console.is_terminal:
            self._live.start()

    def stop(self) -> None:
        self._live.stop()

    def moved(self, state: State) -> None:
        if self._state and state.standing.proofs_on and not self._state.standing.proofs_on:
            self.say("    proofs are on from now, and will name a client that cheats", "magenta")
        self._state = state

    def closed(self, record: RoundRecord, seconds: float, state: State) -> None:
        self._details_shown = set(list(self._details_shown)[-100:])
        if self._shown:
            summary = RoundSummary.of(record, state)
            self.say(_headline(summary, Measure.of(state.charter), seconds))
            for line, style in _details(summary, state.rules):
                self.say(f"    {line}", style)
            self._tell_of_the_field(summary)
            before = self._state.model_digest if self._state else None
            if summary.counted and record.model == before:
                self.say("    no weight moved", "yellow")

    def _tell_of_the_field(self, summary: RoundSummary) -> None:
        """Only when it changes, since a model that needs the wide field mostly keeps needing it."""
        before, self._field_bits = self._field_bits, summary.field_bits or self._field_bits
        if before and self._field_bits and self._field_bits != before:
            why = ", since 4 would be too coarse" if self._field_bits > before else " again"
            self.say(f"    uploads take {summary.bytes_a_parameter} bytes a parameter{why}", "cyan")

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
            awaited = some_names(self._awaited())
            line = f"Round {state.round.number} ({done}): {phase}"
            self._spinner.update(text=Text(line + (f"; awaiting {awaited}" if awaited else "")))
        return self._spinner
