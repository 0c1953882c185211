"""`dppfl.run`: a whole federation in one call."""

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from dppfl.bus.address import parse_address
from dppfl.learning.load import description_of, load_task, prepare_task
from dppfl.logs import configure_logs
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import Charter
from dppfl.report.crowds import how_to_resume
from dppfl.report.progress import Progress
from dppfl.report.summary import RoundSummary, RunSummary
from dppfl.results import Result, RoundResult
from dppfl.runtime.founding import StartingModel, require_workable, standard_parties
from dppfl.runtime.local import folder as local_folder
from dppfl.runtime.local.resuming import require_same_run
from dppfl.runtime.local.run import LocalRun, Outcome
from dppfl.runtime.result import require_moved, why_it_failed, why_it_halted
from dppfl.runtime.task.thread import lock_of
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.reading import merged, parse_settings, read_toml, with_absolute_paths
from dppfl.schemas.settings.run import Settings
from dppfl.schemas.settings.task import TaskSettings
from dppfl.schemas.settings.unused import refuse_unused_in_a_run
from dppfl.schemas.task import Task
from dppfl.storage.files import exclusive
from dppfl.storage.model_file import load_metadata
from dppfl.storage.run_folder import RunFolder

T = TypeVar("T")


def run(
    task: Task | str | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train a task through the whole protocol, or resume the run that `out` holds.

    `task` is an object, "FILE.py:NAME", or None for what the settings name (MNIST by default).
    The keywords are the settings of a TOML file, and override those of `config`.
    """
    configure_logs()
    if isinstance(task, str):
        task, settings = None, settings | {"task": task}
    given = merged(read_toml(Path(config)) if config else {}, with_absolute_paths(settings, Path()))
    folder = RunFolder(Path(parse_settings(given).out or _new_folder()))
    try:
        saved = local_folder.saved_settings(folder)
    except OSError as error:
        raise InputError(f"out: {error}") from None
    chosen = _settled(saved, given)
    charter = local_folder.saved_charter(folder)
    if charter is not None:
        require_same_run(folder, charter.rules, parse_settings(saved), chosen)
    elif chosen.extend:
        raise InputError(f"extend: {folder.root} holds no run")
    began_with = parse_settings(saved) if folder.genesis.exists() else None
    refuse_unused_in_a_run(given, chosen, began_with, task_object=task is not None)

    view = Progress(shown=progress)
    with lock_of(task) if task is not None else contextlib.nullcontext():
        task = _ready_task(task, chosen, charter)
        if charter is None:
            start = StartingModel.founding(task, chosen.initial_model)
        else:
            start = StartingModel.joining(
                task, charter, local_folder.frozen_files(folder, chosen, charter)
            )
        require_workable(chosen.rules, chosen.clients, task, is_new=charter is None)
        if description := description_of(task):
            view.say(description)
    view.say(f"Writing to {folder.root}. If the run is stopped, --out with that folder resumes it.")
    try:
        folder.root.mkdir(parents=True, exist_ok=True)
        with exclusive(folder.root):
            if folder.genesis.exists():
                federation = local_folder.reopen(folder, chosen.private)
            else:
                federation = local_folder.found(folder, chosen, start)
            outcome = _on_own_loop(LocalRun(federation, chosen, task, start, view).run())
    except OSError as error:
        raise RunError(
            f"cannot write the run: {error}. Nothing committed is lost:"
            f" put that right, then run again with --out {folder.root}"
        ) from None
    finally:
        view.stop()
    _require_success(outcome.state, folder, view)
    if not any(past.record.counted for past in outcome.rounds):
        raise RunError("the cohort gate rejected every cohort in every round: nothing was learnt")
    require_moved(outcome.state, federation.genesis)
    return _result(outcome, folder)


def _new_folder() -> Path:
    """The random part keeps apart runs that start in the same second."""
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").resolve()


def _settled(saved: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    chosen = parse_settings(merged(saved, given))
    if chosen.bus is not None:  # Now, since the address is saved in the public folder.
        parse_address(chosen.bus, chosen.broker)
    clients = standard_parties(chosen.clients, members=0).keys()
    for client, row in chosen.willingness.items():
        for name in sorted({client, *row} - clients):
            last = f"client-{chosen.clients - 1}"
            raise InputError(f"willingness: {name!r} is none of client-0 to {last}")
    # In one process nothing is late but by a fault, and many clients should beat less often.
    # Quick heartbeats pay only where there are dropouts to notice.
    per_client = 0.005 if chosen.dropout or chosen.member_dropout else 0.05
    silence = max(2.0 if chosen.bus else 0.25, round(chosen.clients * per_client, 3))
    local = {"deadlines": {"silence": silence, "join": silence}}
    if chosen.bus:
        local["broker"] = {"wait_s": 15}
    return parse_settings(merged(local, saved, given))


def _ready_task(task: Task | None, settings: Settings, charter: Charter | None) -> Task:
    seed = settings.rules.seed
    task_seed = seed if charter is None else charter.terms.task_seed
    if task is None:
        schema = _trained_schema(settings, charter) if settings.csv else None
        task = load_task(
            settings, clients=settings.clients, seed=seed, metadata=schema, task_seed=task_seed
        )
    elif unused := _built_in_task_settings(settings):
        raise InputError(f"`{unused[0]}` cannot be combined with a task object")
    elif isinstance(task, type):
        raise InputError(f"the task is a class: pass {task.__name__}() instead")
    prepare_task(task, settings, range(settings.clients), task_seed)
    return task


def _built_in_task_settings(settings: Settings) -> list[str]:
    return settings.changed(*sorted(set(TaskSettings.__struct_fields__) - {"privacy"}))


def _trained_schema(settings: Settings, charter: Charter | None) -> str | None:
    """Trained weights mean something only with the table schema that they were trained with."""
    if charter is not None:
        return charter.metadata
    return load_metadata(Path(settings.initial_model)) if settings.initial_model else None


def _on_own_loop(work: Coroutine[Any, Any, T]) -> T:
    """On a thread, since the caller may be inside an event loop already, as in a notebook."""
    loop = asyncio.new_event_loop()
    running = loop.create_task(work)

    def serve() -> T:
        try:
            return loop.run_until_complete(running)
        finally:
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.close()

    with ThreadPoolExecutor(1, "dppfl-loop") as thread:
        try:
            return thread.submit(serve).result()
        except KeyboardInterrupt:
            with contextlib.suppress(RuntimeError):  # The run has just ended by itself.
                loop.call_soon_threadsafe(running.cancel)
            raise


def _require_success(state: State, folder: RunFolder, view: Progress) -> None:
    standing = state.standing
    if standing.committed and standing.ending and not standing.ending.failed:
        return
    kept = f"\nIts last model is in {folder.model}." if standing.committed else ""
    if state.round.halt:
        raise RunError(
            f"the run halted in round {state.round.number}: {why_it_halted(state)}."
            f" `dppfl abandon {folder.root}` gives up this round's seal, at a price in privacy."
            + kept
        )
    shown = f"\nThe last error was at {view.last_failure}" if view.last_failure else ""
    why = " ".join(filter(None, (why_it_failed(state), how_to_resume(state, folder.root))))
    raise RunError(f"{why}{kept}{shown}") from view.last_error


def _result(outcome: Outcome, folder: RunFolder) -> Result:
    state = outcome.state
    timed = [(RoundSummary.of(past.record, state), past.seconds) for past in outcome.rounds]
    summary = RunSummary.of(state, (each for each, _ in timed))
    assert summary.result is not None
    return Result(
        weights=outcome.model.weights(),
        rounds=[RoundResult.of(each, state, seconds) for each, seconds in timed],
        rounds_committed=summary.rounds_committed,
        model_round=summary.model_round,
        score_name=summary.measure.name,
        accuracy=summary.result.headline_score,
        validation_accuracy=summary.result.validation_score,
        test_accuracy=summary.result.test_score,
        ending=str(summary.ending),
        model=folder.model,
        out=folder.root,
        federation=summary.federation,
    )
