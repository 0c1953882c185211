"""From settings to a task. Nothing here imports torch unless a torch task is asked for."""

from collections.abc import Iterable

from dppfl.learning.user_task import blame, load_user_task
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.task import TaskSettings
from dppfl.schemas.task import ChecksClients, DescribesItself, TakesPrivacy, TakesSeed, Task, offers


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
    if settings.task is not None:
        _refuse_beside("task", settings.changed("csv", "label", "table", "download", "mnist"))
        task = load_user_task(
            settings.task,
            clients=clients,
            seed=seed,
            client=client,
            metadata=metadata,
            data=settings.data,
        )
    elif settings.changed("csv", "label", "table"):
        _refuse_beside("csv", settings.changed("data", "download", "mnist"))
        from dppfl.learning.table.task import load_table_task

        task = load_table_task(
            settings, clients=clients, seed=seed, client=client, metadata=metadata
        )
    else:
        from dppfl.learning.mnist.task import load_mnist_task

        task = load_mnist_task(settings, clients=clients, seed=seed)
    local = () if client is None else (client,)
    prepare_task(task, settings, local, seed if task_seed is None else task_seed)
    return task


def prepare_task(task: Task, settings: TaskSettings, clients: Iterable[int], seed: int = 0) -> None:
    """Apply the seed and the privacy budget, and refuse now if a local client cannot train."""
    if offers(task, TakesSeed) and callable(task.use_seed):
        with blame("the task's use_seed() failed"):
            task.use_seed(seed)
    if settings.privacy is not None:
        if not offers(task, TakesPrivacy):
            raise InputError(
                f"`privacy` needs a TorchTask or the MNIST task, not {type(task).__name__}"
            )
        with blame("the task cannot start"):
            task.use_privacy(settings.privacy)
    if offers(task, ChecksClients):
        for client in clients:
            with blame(f"the task of client {client} cannot start"):
                task.check_client(client)


def description_of(task: Task) -> str | None:
    if not offers(task, DescribesItself):
        return None
    with blame("the task's describe() failed"):
        return str(task.describe())


def _refuse_beside(chosen: str, unused: list[str]) -> None:
    """A setting that the chosen task would ignore is a mistake, and the user should know."""
    if unused:
        raise InputError(f"`{unused[0]}` cannot be combined with `{chosen}`")
