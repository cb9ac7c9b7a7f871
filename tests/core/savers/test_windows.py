"""The Windows branches of the atomic write, with a fake `sys.platform`."""

import os
from pathlib import Path
from types import SimpleNamespace

from stopwatch_es.storage import atomic


def test_sync_opens_file_in_binary_mode(monkeypatch):
    """In text mode, Windows removes a trailing 0x1A byte from a file that is opened with O_RDWR."""
    binary_flag, recorded_flags = 0x8000, []

    def open_file(path, flags):
        recorded_flags.append(flags)
        return os.open(path, os.O_RDWR)

    fake_os = SimpleNamespace(**vars(os) | {"O_BINARY": binary_flag, "open": open_file})
    monkeypatch.setattr(atomic, "os", fake_os)
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="win32"))
    (path := Path("weights")).write_bytes(b"\x1a")
    atomic.sync_to_disk(path)
    assert recorded_flags == [os.O_RDWR | binary_flag]
