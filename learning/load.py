"""From settings to a task. Nothing here imports torch unless a torch task is asked for."""

from dppfl.learning.user_task import load_user_task
from dppfl.schemas.errors import InputError
from dppfl.schemas.table_settings import TableSettings
from dppfl.schemas.task import Task
from dppfl.schemas.task_settings import MnistSettings, TaskSettings


def load_task(
    settings: TaskSettings,
    *,
    clients: int,
    seed: int,
    client: int | None = None,
    metadata: str | None = None,
) -> Task:
    """Build the task that the settings name; MNIST if they name none.

    A deployed agent passes its own index as `client`, and the ledger's `metadata`.
    """
    _refuse_unused(settings)
    if settings.task is not None:
        return load_user_task(
            settings.task,
            clients=clients,
            seed=seed,
            client=client,
            metadata=metadata,
            data=settings.data,
        )
    if _names_a_table(settings):
        from dppfl.learning.table_task import load_table_task

        return load_table_task(
            settings, clients=clients, seed=seed, client=client, metadata=metadata
        )
    from dppfl.learning.mnist_task import load_mnist_task

    return load_mnist_task(settings, clients=clients, seed=seed)


def _names_a_table(settings: TaskSettings) -> bool:
    return (settings.csv, settings.label, settings.table) != (None, None, TableSettings())


def _refuse_unused(settings: TaskSettings) -> None:
    """A setting that the chosen task would ignore is a mistake, and the user should know."""
    given = {
        "csv": settings.csv is not None,
        "label": settings.label is not None,
        "table": settings.table != TableSettings(),
        "data": settings.data is not None,
        "download": settings.download,
        "mnist": settings.mnist != MnistSettings(),
    }
    if settings.task is not None:
        chosen, used = "task", {"data"}
    elif _names_a_table(settings):
        chosen, used = "csv", {"csv", "label", "table"}
    else:
        return
    for name, is_given in given.items():
        if is_given and name not in used:
            raise InputError(f"`{name}` cannot be combined with `{chosen}`")
