"""The thread on which users' task code runs: one call at a time, and open to an interrupt."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from weakref import WeakValueDictionary

_UNWINDING_S = 2.0

_locks: WeakValueDictionary[int, threading.Semaphore] = WeakValueDictionary()
_guard = threading.Lock()


def lock_of(task: object) -> threading.Semaphore:
    """Held across runs too: a call that is deep in a library outlasts its run's interrupt."""
    with _guard:
        return _locks.setdefault(id(task), threading.Semaphore())


class TaskCalls:
    """Ctrl-C reaches only the main thread. Training that went on would disturb the next run's."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._thread: int | None = None
        self._stopped = False
        self._returned = threading.Event()

    @contextlib.contextmanager
    def calling(self, task: object) -> Iterator[None]:
        with lock_of(task):
            try:
                with self._guard:
                    if self._stopped:
                        raise KeyboardInterrupt
                    self._thread = threading.get_ident()
                yield
            finally:
                try:
                    with self._guard:
                        self._thread = None
                finally:
                    if self._stopped:  # The interrupt may have come too late: withdraw it.
                        _raise_in(threading.get_ident(), None)
                        self._returned.set()

    def stop(self) -> None:
        """Raise KeyboardInterrupt in the call under way, at its next line of Python."""
        with self._guard:
            self._stopped = True
            if self._thread is None:
                return
            _raise_in(self._thread, KeyboardInterrupt)
        self._returned.wait(_UNWINDING_S)


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread), None if error is None else ctypes.py_object(error)
    )
