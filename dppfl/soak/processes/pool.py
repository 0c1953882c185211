"""Real processes that a soak kills, pauses and restarts, and whose memory it watches."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from dppfl.schemas.errors import InputError

DPPFL = (sys.executable, "-m", "dppfl")
_SAMPLES_TO_JUDGE = 40


class Process:
    def __init__(self, name: str, command: Sequence[str], log: Path) -> None:
        self.name, self.log = name, log
        self._command = command
        self._child: subprocess.Popen[bytes] | None = None
        self._back_at: float | None = None
        self._lives: list[list[int]] = []  # Resident bytes after each round, for each start.

    @property
    def is_away(self) -> bool:
        return self._back_at is not None

    @property
    def exit_code(self) -> int | None:
        """Of an exit that was the process's own doing."""
        return self._child.poll() if self._child else None

    def start(self) -> None:
        try:
            with self.log.open("ab") as log:
                self._child = subprocess.Popen(
                    self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
                )
        except OSError as error:
            raise InputError(f"cannot start the {self.name}: {error}") from None
        self._lives.append([])

    def kill(self, seconds: float = 0) -> None:
        if self._child is not None:
            self._signal(signal.SIGKILL)
            self._child.wait()
        self._child, self._back_at = None, time.monotonic() + seconds

    def pause(self, seconds: float) -> None:
        self._signal(signal.SIGSTOP)
        self._back_at = time.monotonic() + seconds

    def come_back(self, now: float) -> None:
        if self._back_at is not None and now >= self._back_at:
            self._back_at = None
            if self._child is None:
                self.start()
            else:
                self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        if self._child is not None and self._child.poll() is None:
            os.killpg(self._child.pid, number)  # A broker's launcher may have children.

    def sample_memory(self) -> None:
        if self._child is not None and self._child.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._lives[-1].append(psutil.Process(self._child.pid).memory_info().rss)

    def memory(self) -> tuple[int, float, float] | None:
        """Of its longest life: the rounds, and the median bytes in the second and last quarters."""
        samples = max(self._lives, key=len, default=[])
        if len(samples) < _SAMPLES_TO_JUDGE:
            return None
        quarter = len(samples) // 4
        early, late = samples[quarter : 2 * quarter], samples[-quarter:]
        return len(samples), statistics.median(early), statistics.median(late)

    def last_words(self) -> tuple[str, ...]:
        return tuple(self.log.read_text(errors="replace").splitlines()[-20:])
