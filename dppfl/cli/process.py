"""A command's process, and the workers that a user's task starts from it."""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from typing import NoReturn, cast

STOPS = (signal.SIGTERM, signal.SIGINT)
_WATCH_S = 0.1


def keep_signals_from_forks() -> None:
    """A forked worker inherits the handlers, and the socket by which they wake the event loop.

    So the SIGTERM with which a pool ends its workers would stop this process, and not them.
    """

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)

    def reset() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        release()

    os.register_at_fork(
        # A worker may be told to end before it has run at all.
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOPS),
        after_in_parent=release,
        after_in_child=reset,
    )


@functools.cache
def end_forks_with_this_process() -> None:
    """However it ends. A fork that lived on would keep the folder locked, and a port taken."""
    parent = os.getpid()

    def note_parent() -> None:
        nonlocal parent
        parent = os.getpid()

    def watch(own_parent: int) -> None:
        while os.getppid() == own_parent:
            time.sleep(_WATCH_S)
        os._exit(1)

    os.register_at_fork(
        before=note_parent,
        after_in_child=lambda: threading.Thread(target=watch, args=(parent,), daemon=True).start(),
    )


def exit_at_once(code: int) -> NoReturn:
    """Python would first wait for a training thread to finish."""
    import multiprocessing

    sys.stdout.flush()
    for worker in multiprocessing.active_children():  # Some would wait for work for ever.
        with contextlib.suppress(ProcessLookupError):
            os.kill(cast(int, worker.pid), signal.SIGKILL)  # Those of joblib have no kill().
    os._exit(code)
