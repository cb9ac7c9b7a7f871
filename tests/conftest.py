import atexit
import errno
import io
import os
import signal
import socket
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.remote.environment import isolate_cloud_configuration

os.environ.setdefault("KERAS_BACKEND", "torch")
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # else JAX takes most of a GPU

# This socket reserves a port and never listens, so an S3 request outside tests/remote fails to connect.
reserved_socket = socket.socket()
reserved_socket.bind(("127.0.0.1", 0))
atexit.register(reserved_socket.close)
isolate_cloud_configuration(reserved_socket.getsockname()[1])

# Seeded and quick by default; `pytest --hypothesis-profile=deep` searches at random and for longer.
shared = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=150, **shared)
settings.register_profile("deep", derandomize=False, max_examples=3000, **shared)
settings.load_profile("quick")

# Assertions in helper modules get pytest's detailed messages too.
for path in Path(__file__).parent.rglob("*.py"):
    if not path.name.startswith(("test_", "conftest", "__init__", "environment")):
        pytest.register_assert_rewrite(
            ".".join(path.relative_to(Path(__file__).parents[1]).with_suffix("").parts)
        )


@pytest.fixture(autouse=True)
def use_own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored


@pytest.fixture
def sequential_mount(monkeypatch):
    """A new file can neither seek nor be read until it is closed. Gives the paths that were written."""
    written = {}

    class Sequential(io.FileIO):
        def seekable(self):
            return False

    def open_(path, mode="r", *args, open_=Path.open, **options):
        if "+" in mode or "a" in mode or not getattr(written.get(path), "closed", True):
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        if mode not in ("wb", "xb"):
            return open_(path, mode, *args, **options)
        written[path] = io.BufferedWriter(Sequential(path, mode[0]))
        return written[path]

    monkeypatch.setattr(Path, "open", open_)
    return written
