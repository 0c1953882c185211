"""One call at a time on a user's task, across runs too.

An interrupted run cannot stop its `train`, so in a notebook that may still be at work when the
next run begins with the same task.
"""

import threading
from weakref import WeakValueDictionary

_locks: WeakValueDictionary[int, threading.Semaphore] = WeakValueDictionary()
_guard = threading.Lock()


def lock_of(task: object) -> threading.Semaphore:
    with _guard:
        return _locks.setdefault(id(task), threading.Semaphore())
