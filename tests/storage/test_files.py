"""Atomic writes and folder locks."""

import threading

import pytest

from dppfl.schemas.errors import InputError
from dppfl.storage.files import exclusive, unfinished_path, write_atomically


def test_a_planted_link_is_not_written_through(tmp_path):
    (tmp_path / "victim").write_text("precious")
    unfinished_path(tmp_path / "file").symlink_to(tmp_path / "victim")
    write_atomically(tmp_path / "file", b"new")
    assert [(tmp_path / name).read_text() for name in ("victim", "file")] == ["precious", "new"]


def test_a_locked_folder_is_refused(tmp_path):
    with exclusive(tmp_path), pytest.raises(InputError, match="in use"), exclusive(tmp_path):
        pass


def test_a_locked_folder_can_be_waited_for(tmp_path):
    entered = threading.Event()

    def enter():
        with exclusive(tmp_path, wait=True):
            entered.set()

    with exclusive(tmp_path):
        threading.Thread(target=enter, daemon=True).start()
        assert not entered.wait(0.2)
    assert entered.wait(30)
