"""From settings to a task. Nothing here imports torch unless a torch task is asked for."""

from collections.abc import Iterable

from dppfl.learning.user_task import blame, load_user_task
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.table import TableSettings
from dppfl.schemas.settings.task import MnistSettings, TaskSettings
from dppfl.schemas.task import ChecksClients, DescribesItself, TakesPrivacy, TakesSeed, Task


def load_task(
    settings: TaskSettings,
    *,
    clients: int,
    seed: int,
    client: int | None = None,
    metadata: str | None = None,
    task_seed: int | None = None,
) -> Task:
    """Build the task that the settings name; MNIST if they name none.

    A deployed agent passes its own index as `client`. Whoever joins a federation passes its
    `metadata` and `task_seed`.
    """
    _refuse_unused(settings)
    task = _build(settings, clients=clients, seed=seed, client=client, metadata=metadata)
    local = () if client is None else (client,)
    prepare_task(task, settings, local, seed if task_seed is None else task_seed)
    return task


def prepare_task(task: Task, settings: TaskSettings, clients: Iterable[int], seed: int = 0) -> None:
    """Apply the seed and the privacy budget, and refuse now if a local client cannot train."""
    if isinstance(task, TakesSeed) and callable(task.use_seed):
        with blame("the task's use_seed() failed"):
            task.use_seed(seed)
    if settings.privacy is not None:
        if not isinstance(task, TakesPrivacy):
            raise InputError(
                f"`privacy` needs a TorchTask or the MNIST task, not {type(task).__name__}"
            )
        with blame("the task cannot start"):
            task.use_privacy(settings.privacy)
    if isinstance(task, ChecksClients):
        for client in clients:
            with blame(f"the task of client {client} cannot start"):
                task.check_client(client)


def description_of(task: Task) -> str | None:
    if not isinstance(task, DescribesItself):
        return None
    with blame("the task's describe() failed"):
        return str(task.describe())


def _build(
    settings: TaskSettings, *, clients: int, seed: int, client: int | None, metadata: str | None
) -> Task:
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
        from dppfl.learning.table.task import load_table_task

        return load_table_task(
            settings, clients=clients, seed=seed, client=client, metadata=metadata
        )
    from dppfl.learning.mnist.task import load_mnist_task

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
