"""moto's S3 server on 127.0.0.1, with fault injection. The benchmarks use it too."""

import itertools
import logging
import os
import socket
import threading
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple
from unittest import mock

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from s3fs import S3FileSystem
from werkzeug.serving import ThreadedWSGIServer

from tests.remote.environment import isolate_cloud_configuration

TIMEOUT_SECONDS = 60
bucket_numbers = itertools.count()  # moto's buckets are global to the process


class Request(NamedTuple):
    method: str
    key: str
    byte_count: int


class Fault(Enum):
    DENY = auto()  # respond with 403
    FAIL = auto()  # respond with 500
    DROP_REQUEST = auto()  # close the connection without executing the request
    DROP_RESPONSE = auto()  # execute the request, and close the connection without responding


ERROR_RESPONSES = {
    Fault.DENY: ("403 Forbidden", "AccessDenied"),
    Fault.FAIL: ("500 Internal Server Error", "InternalError"),
}


class Bucket:
    """Accesses a new bucket through boto3, independently of fsspec and of the code under test."""

    def __init__(self, client):
        self._client = client
        self.name = f"bucket-{next(bucket_numbers)}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def list_keys(self):
        response = self._client.list_objects_v2(Bucket=self.name)
        return sorted(entry["Key"] for entry in response.get("Contents", []))

    def read_object(self, key):
        return self._client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write_object(self, key, data):
        self._client.put_object(Bucket=self.name, Key=key, Body=data)

    def delete_object(self, key):
        self._client.delete_object(Bucket=self.name, Key=key)

    def delete(self):
        """Delete the bucket with its objects and incomplete uploads, which moto holds in temporary files."""
        for upload in self._client.list_multipart_uploads(Bucket=self.name).get("Uploads", []):
            self._client.abort_multipart_upload(
                Bucket=self.name, Key=upload["Key"], UploadId=upload["UploadId"]
            )
        for key in self.list_keys():
            self.delete_object(key)
        self._client.delete_bucket(Bucket=self.name)


class S3Server(ThreadedWSGIServer):
    """Appends each request to `requests`. Start it with `run_s3_server`."""

    def __init__(self):
        super().__init__("127.0.0.1", 0, self._handle_request)
        self.requests = []
        self.client = None
        self._application = DomainDispatcherApplication(create_backend_app)
        self._select_fault = lambda request: None
        self._connection_count = 0
        self._connection_closed = threading.Condition()

    @contextmanager
    def create_bucket(self):
        """Yield a new `Bucket`, and delete it on exit."""
        bucket = Bucket(self.client)
        try:
            yield bucket
        finally:
            bucket.delete()

    @contextmanager
    def intercept_requests(self, select_fault):
        """Call `select_fault(request)` before each request. It may block, and returns a `Fault` or None."""
        with mock.patch.object(self, "_select_fault", select_fault):
            yield

    def wait_until_idle(self):
        """Wait until the requests that a killed client had sent are committed or discarded."""
        self.client.list_buckets()  # connections are accepted in order
        with self._connection_closed:
            assert self._connection_closed.wait_for(lambda: not self._connection_count, TIMEOUT_SECONDS)

    def process_request(self, request, client_address):
        with self._connection_closed:
            self._connection_count += 1
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        super().shutdown_request(request)
        with self._connection_closed:
            self._connection_count -= 1
            self._connection_closed.notify_all()

    def _handle_request(self, environ, start_response):
        key = environ["PATH_INFO"].removeprefix("/").partition("/")[2]
        request = Request(environ["REQUEST_METHOD"], key, int(environ.get("CONTENT_LENGTH") or 0))
        self.requests.append(request)
        fault = self._select_fault(request)
        if fault is None:
            return self._application(environ, start_response)
        if fault in ERROR_RESPONSES:
            status, code = ERROR_RESPONSES[fault]
            environ["wsgi.input"].read(request.byte_count)
            start_response(status, [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        if fault is Fault.DROP_RESPONSE:
            list(self._application(environ, lambda *response: None))
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionAbortedError


@contextmanager
def run_s3_server():
    """Yield a running `S3Server`, which is the S3 endpoint of this process and its children until exit."""
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    with mock.patch.dict(os.environ), S3Server() as server:
        isolate_cloud_configuration(server.port)
        S3FileSystem.clear_instance_cache()  # a cached client keeps its endpoint
        server.client = boto3.Session().client("s3")
        thread = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
            S3FileSystem.clear_instance_cache()
