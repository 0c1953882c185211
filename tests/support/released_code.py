"""The released dppfl, taken from git, for tests that need a released run together with its keys."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

RELEASE = "7fd3023"
ROOT = Path(__file__).parents[2]
_FOLDERS = "agents audit bus chaincode_adapter learning protocol runtime schemas soak".split()  # noqa: SIM905


class Release:
    def __init__(self, folder):
        command = ["git", "-C", ROOT, "archive", RELEASE, "dppfl", *_FOLDERS]
        archive = subprocess.run(command, capture_output=True)
        if archive.returncode:
            pytest.skip(f"this copy lacks the git history with the release, {RELEASE}")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        for name in _FOLDERS:
            (folder / name).rename(folder / "dppfl" / name)
        self.environment = os.environ | {"PYTHONPATH": str(folder)}
        assert self.python("-c", "import dppfl; print(dppfl.__file__)").startswith(str(folder))

    def python(self, *arguments, code=0):
        command = [sys.executable, "-P", *map(str, arguments)]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout

    def cli(self, *arguments, code=0):
        return self.python("-m", "dppfl", *arguments, code=code)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))
