"""A round's phases, in order. The coordinator, scenarios, audit and report all read this table.

The ledger knows only stages, since it moves by decisions. A stage may hold several phases.
"""

from dataclasses import dataclass
from enum import StrEnum

from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.topics import Topic


class Stage(StrEnum):
    OPENING = "opening"
    READY = "ready"
    UPLOAD = "upload"
    # These four come only in a round with proofs.
    FIXED = "fixed"
    PROVING = "proving"
    TRACING = "tracing"
    JUDGED = "judged"
    SEALED = "sealed"
    HALTED = "halted"


@dataclass(frozen=True)
class Phase:
    stage: Stage
    answer: type[events.Payload]  # What it waits for. Its topic gives the phase its name.
    decision: type[decisions.Decision] | None  # Ends it. Without one, the last answer does.

    @property
    def topic(self) -> Topic:
        return self.answer.topic

    @property
    def name(self) -> str:
        return self.topic.value


OPEN = Phase(Stage.OPENING, events.MemberKey, decisions.Open)
READY = Phase(Stage.READY, events.Ready, None)
ESCROW = Phase(Stage.READY, events.Receipts, decisions.Group)
UPLOAD = Phase(Stage.UPLOAD, events.Upload, decisions.Seal)
# With proofs, `Fix` ends the upload, and the seal follows these. They share the name "proof".
NONCE = Phase(Stage.FIXED, events.Nonce, decisions.Challenge)
PROVE = Phase(Stage.PROVING, events.Proof, None)
VOUCH = Phase(Stage.PROVING, events.Vouchers, decisions.Judge)
TRACE = Phase(Stage.TRACING, events.RoundKey, decisions.Trace)
CLOSE = Phase(Stage.JUDGED, events.Links, decisions.Seal)  # Its answers are all in already.
RECOVER = Phase(Stage.SEALED, events.MaskSum, None)
COMMIT = Phase(Stage.SEALED, events.NewModel, decisions.Commit)
PROOF_PHASES = (NONCE, PROVE, VOUCH, TRACE, CLOSE)
PHASES = (OPEN, READY, ESCROW, UPLOAD, *PROOF_PHASES, RECOVER, COMMIT)
PROOF_STAGES = tuple(dict.fromkeys(phase.stage for phase in PROOF_PHASES))


@dataclass(frozen=True)
class StageWords:
    key: str  # In a soak's scenario and its report.
    activity: str  # In a run's live line.
    standing: str  # After "Round 3 is".
    last_awaited: str  # Whose move it is once every party has answered.


STAGES = {
    Stage.OPENING: StageWords(
        "open",
        "open",
        "not open yet",
        "the coordinator, which opens the round once enough clients are there",
    ),
    Stage.READY: StageWords(
        "train",
        "training and escrow",
        "in training and escrow",
        "the members' receipts, then the coordinator",
    ),
    Stage.UPLOAD: StageWords(
        "upload",
        "upload",
        "taking uploads",
        "the rest of the uploads' chunks, then the coordinator",
    ),
    Stage.FIXED: StageWords("proof", "challenge", "drawing its challenge", "the coordinator"),
    Stage.PROVING: StageWords(
        "proof",
        "proofs",
        "taking proofs of length",
        "the members' vouchers and links, then the coordinator",
    ),
    Stage.TRACING: StageWords(
        "proof",
        "tracing a wrong mask",
        "tracing a wrong mask",
        "the members' links, then the coordinator",
    ),
    Stage.JUDGED: StageWords("proof", "proofs", "done with its proofs", "the coordinator"),
    Stage.SEALED: StageWords(
        "recover",
        "recover and commit",
        "sealed, and waits for its mask sums",
        "the rest of the mask sums, then the committer",
    ),
    Stage.HALTED: StageWords("recover", "halted", "halted", "the operator"),
}
STAGE_KEYS = tuple(dict.fromkeys(words.key for words in STAGES.values()))


def phases_of(stage: Stage) -> list[Phase]:
    return [phase for phase in PHASES if phase.stage is stage]
