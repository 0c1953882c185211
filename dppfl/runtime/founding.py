"""Making a federation's genesis from its settings, its task and its parties' certificates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from dppfl.identity.authority import Authority
from dppfl.learning.user_task import blame
from dppfl.protocol.contract.certificates import read_certificate
from dppfl.protocol.contract.operator_rules import rules_problem
from dppfl.protocol.contract.values import Charter
from dppfl.protocol.model import Layout, Model, frozen_digest
from dppfl.protocol.secure_sum.vectors import VectorStore, write_whole
from dppfl.runtime.task.frozen_weights import MOST_BYTES_TO_COPY, Tensors, settle_frozen_weights
from dppfl.schemas import task as tasks
from dppfl.schemas.errors import InputError
from dppfl.schemas.limits import MAX_METADATA_CHARACTERS, MAX_SCORE_NAME_CHARACTERS
from dppfl.schemas.scores import UNNAMED
from dppfl.schemas.settings.run import Settings
from dppfl.schemas.settings.scenario import Scenario
from dppfl.schemas.wire.decisions import Genesis, Terms
from dppfl.schemas.wire.primitives import Role
from dppfl.schemas.wire.rules import Rules
from dppfl.storage.model_file import load_weights


def standard_parties(clients: int, members: int) -> dict[str, Role]:
    return (
        {"coordinator": Role.COORDINATOR, "committer": Role.COMMITTER}
        | {f"member-{index}": Role.MEMBER for index in range(members)}
        | {f"client-{index}": Role.CLIENT for index in range(clients)}
    )


@dataclass(frozen=True, repr=False)
class StartingModel:
    """What a task brings to a run before its first round."""

    model: Model
    frozen: Tensors
    metadata: str
    score_name: str = UNNAMED

    @classmethod
    def founding(cls, task: tasks.Task, initial_model: str | None = None) -> Self:
        """With what only the founder asks of a task."""
        start = cls.of(task)
        if initial_model is not None:
            weights = _from_file(Path(initial_model), start.model.layout, start.frozen)
            start = replace(start, model=Model.of(start.model.layout, weights))
        return replace(start, score_name=_score_name(task))

    @classmethod
    def of(cls, task: tasks.Task) -> Self:
        for method in ("initial_weights", "train"):
            if not callable(getattr(task, method, None)):
                raise InputError(
                    f"a task needs a {method}() method; {type(task).__name__} has none"
                )
        with blame("the task cannot start"):
            weights = task.initial_weights()
            buffers = task.buffers() if tasks.offers(task, tasks.NamesBuffers) else ()
            frozen = task.frozen_weights() if tasks.offers(task, tasks.HasFrozenWeights) else {}
            metadata = task.metadata() if tasks.offers(task, tasks.HasMetadata) else ""
        if not isinstance(metadata, str) or len(metadata) > MAX_METADATA_CHARACTERS:
            raise InputError(
                f"metadata() must return text of at most {MAX_METADATA_CHARACTERS:,} characters"
            )
        return cls(Model.of(Layout.of(weights, buffers), weights), frozen, metadata)

    @classmethod
    def joining(cls, task: tasks.Task, charter: Charter, frozen_files: Sequence[Path]) -> Self:
        """Refuses a task other than the one that the federation was founded with."""
        start = cls.of(task)
        ours, theirs = set(start.model.layout.tensors), set(charter.tensors)
        for tensor in sorted(ours ^ theirs, key=lambda tensor: tensor.name):
            raise InputError(f"the task's model differs from the run's, at tensor {tensor.name!r}")
        frozen = settle_frozen_weights(task, start.frozen, charter, frozen_files)
        return replace(start, frozen=frozen)

    @property
    def has_few_frozen_weights(self) -> bool:
        return 0 < sum(tensor.nbytes for tensor in self.frozen.values()) <= MOST_BYTES_TO_COPY


def _score_name(task: tasks.Task) -> str:
    name: object = task.score_name if tasks.offers(task, tasks.NamesScore) else UNNAMED
    with blame("the task cannot be scored"):
        name = name() if callable(name) else name
    longest = MAX_SCORE_NAME_CHARACTERS
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= longest):
        raise InputError(f"score_name() must return 1 to {longest} printable characters")
    return name


def _from_file(path: Path, layout: Layout, frozen: Tensors) -> tasks.Weights:
    stored = load_weights(path)
    weights = {}
    for tensor, dtype in zip(layout.tensors, layout.dtypes, strict=True):
        found = stored.pop(tensor.name, None)
        if found is None or found.shape != tensor.shape:
            raise InputError(
                f"initial_model: {path} lacks a tensor {tensor.name!r} of shape {tensor.shape}"
            )
        weights[tensor.name] = found.astype(dtype)
    for name, found in stored.items():
        if name not in frozen:
            raise InputError(f"initial_model: {path} has a tensor {name!r} that the model lacks")
        if frozen_digest({name: found}) != frozen_digest({name: frozen[name]}):
            raise InputError(f"initial_model: frozen tensor {name!r} differs from the task's own")
    Layout.of(weights)  # Refuses values that are not finite.
    return weights


def require_workable(rules: Rules, clients: int, task: tasks.Task, *, is_new: bool = True) -> None:
    if problem := rules_problem(rules.as_founded(clients) if is_new else rules, clients):
        raise InputError(problem)
    if rules.weighting == "samples" and not tasks.offers(task, tasks.CountsSamples):
        raise InputError('weighting = "samples" needs a task with a samples(client) method')
    if rules.patience and not _validates(task):
        raise InputError("patience needs a validation set: a task whose evaluate() gives a score")
    if is_new and rules.sensitivity != Rules().sensitivity and not _validates(task):
        raise InputError("sensitivity needs a validation set: reputations follow its score")
    if rules.cohort_size and not _gates_cohorts(task):
        raise InputError(
            "cohort_size needs a hold-out set: a task whose holdout_score() gives a score"
        )


def _validates(task: tasks.Task) -> bool:
    if not tasks.offers(task, tasks.Evaluates):
        return False
    with blame("the task's evaluate() failed"):
        return task.evaluate(task.initial_weights()) is not None


def _gates_cohorts(task: tasks.Task) -> bool:
    if not tasks.offers(task, tasks.GatesCohorts):
        return False
    with blame("the task's holdout_score() failed"):
        return task.holdout_score(task.initial_weights()) is not None


def split_into_cohorts(clients: Sequence[str], size: int | None) -> tuple[tuple[str, ...], ...]:
    """Runs of consecutive clients, none shorter than `size`."""
    count = len(clients) // size if size else 0
    edges = [len(clients) * index // count for index in range(count + 1)] if count else []
    return tuple(tuple(clients[edges[index] : edges[index + 1]]) for index in range(count))


def make_genesis(
    authority: Authority,
    certificates: Sequence[bytes],
    start: StartingModel,
    vectors: VectorStore,
    settings: Settings | Scenario,
    unix_ms: int,
) -> bytes:
    """Sign the genesis, and put the initial model in `vectors` for the committer to send."""
    subjects = [read_certificate(each, authority.certificate) for each in certificates]
    clients = [subject.name for subject in subjects if subject.role is Role.CLIENT]
    committer = next(subject.name for subject in subjects if subject.role is Role.COMMITTER)
    rules, data = settings.rules.as_founded(len(clients)), start.model.data
    cohort_size = rules.cohort_size or (len(clients) if rules.keeps_crowds else None)
    genesis = Genesis(
        authority=authority.certificate,
        certificates=tuple(certificates),
        cohorts=split_into_cohorts(clients, cohort_size),
        rules=rules,
        rounds=settings.rounds,
        deadlines=settings.deadlines,
        tensors=start.model.layout.tensors,
        model=write_whole(vectors.create(0, committer, data.nbytes), data),
        frozen=frozen_digest(start.frozen),
        metadata=start.metadata,
        terms=Terms(
            score_name=start.score_name,
            task_seed=rules.seed,
            keeps_best=rules.patience is not None,
            records_accounts=True,
            one_stream_a_pair=True,
        ),
    )
    return authority.signer.sign(genesis, round=0, sent_ms=unix_ms).raw
