import os
import tempfile

import pytest
from s3fs import S3FileSystem

from tests.remote.server import run_s3_server


@pytest.fixture(scope="session")
def server():
    """Start one server per process, because etils caches its client, and so the endpoint, for Keras."""
    with run_s3_server() as server:
        os.environ["AWS_MAX_ATTEMPTS"] = "1"  # botocore's backoff would take seconds per failed request
        yield server


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setattr(S3FileSystem, "retries", 2)
    with server.create_bucket() as bucket:
        yield bucket


@pytest.fixture
def staging_directory(tmp_path_factory, monkeypatch):
    """Return an empty directory that is the temporary directory of this process and its children."""
    directory = tmp_path_factory.mktemp("staging")
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory
