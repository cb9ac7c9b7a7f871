"""Errors before training, credentials, and missing packages."""

import os
import pickle
import traceback
from pathlib import Path

import pytest

from stopwatch_es import FileSaver, Monitor, TopKSaver, describe
from stopwatch_es.adapters.torch import EarlyStopping
from stopwatch_es.report.cli import main
from tests.remote.helpers import fail_uploads, make_monitor
from tests.remote.server import Fault
from tests.support import observe_values, run_python

CONSTRUCTORS = {
    "FileSaver": lambda url: Monitor(saver=FileSaver(f"{url}/best.npz")),
    "TopKSaver": lambda url: Monitor(saver=TopKSaver(f"{url}/top", 2)),
    "path_to_save": lambda url: EarlyStopping(path_to_save=f"{url}/best.pt"),
}
for_each_constructor = pytest.mark.parametrize("construct", CONSTRUCTORS.values(), ids=CONSTRUCTORS)
SECRET = "secret-in-url"


def format_error(error):
    return "".join(traceback.format_exception(error))


@for_each_constructor
def test_missing_bucket_raises_before_training_and_is_not_created(server, construct):
    with pytest.raises(OSError, match=r"bucket.*s3://missing/|s3://missing/.*bucket"):
        construct("s3://missing")
    assert "missing" not in [entry["Name"] for entry in server.client.list_buckets()["Buckets"]]


@for_each_constructor
def test_denied_write_raises_before_training(server, bucket, construct):
    with (
        server.intercept_requests(lambda request: Fault.DENY if request.method == "PUT" else None),
        pytest.raises(PermissionError, match=bucket.url),
    ):
        construct(bucket.url)


@for_each_constructor
def test_write_check_leaves_no_object(bucket, construct):
    construct(bucket.url)
    assert bucket.list_keys() == []


def test_describe_needs_no_write_permission(server, bucket):
    observe_values(make_monitor(url := f"{bucket.url}/best.npz"), [0.5])
    with server.intercept_requests(lambda request: None if request.method in ("GET", "HEAD") else Fault.DENY):
        assert describe(url).value == 0.5


@for_each_constructor
@pytest.mark.parametrize("prefix", ["unknown://", "file://", "simplecache::s3://"])
def test_unsupported_scheme_raises_without_request(server, bucket, construct, prefix):
    server.requests.clear()
    with pytest.raises(ValueError, match=r"scheme|'::'"):
        construct(f"{prefix}{bucket.name}")
    assert server.requests == os.listdir() == []


def test_url_in_pathlib_path_raises(bucket):
    with pytest.raises(ValueError, match=r"\bstr\b"):
        FileSaver(Path(f"{bucket.url}/best.npz"))
    assert os.listdir() == []


@pytest.mark.parametrize(
    "template", ["s3://key:{secret}@{bucket}/best.npz", "s3://{bucket}/best.npz?token={secret}"]
)
def test_url_with_credentials_is_rejected_without_being_printed(server, bucket, capsys, template):
    url = template.format(secret=SECRET, bucket=bucket.name)
    server.requests.clear()
    for open_url in (
        FileSaver,
        describe,
        lambda url: TopKSaver(url, 2),
        lambda url: EarlyStopping(path_to_save=url),
    ):
        with pytest.raises(ValueError, match="credentials") as error:
            open_url(url)
        assert SECRET not in format_error(error.value)
    assert main(["info", url]) == 1
    assert SECRET not in "".join(capsys.readouterr())
    assert server.requests == []


def test_credentials_are_absent_from_state_objects_and_errors(server, bucket):
    observe_values(monitor := make_monitor(f"{bucket.url}/best.npz"), [0.9])
    outputs = [monitor.state_dict(), pickle.dumps(monitor), monitor, vars(monitor.saver)]
    outputs.append(bucket.read_object("best.npz"))
    for fault in (Fault.DENY, Fault.DROP_REQUEST):
        with server.intercept_requests(fail_uploads(fault)), pytest.raises(OSError) as error:
            observe_values(monitor, [0.5], start=1)
        outputs.append(format_error(error.value))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        assert os.environ[name] not in repr(outputs)


@pytest.mark.parametrize("package", ["fsspec", "s3fs"])
def test_missing_package_is_named(bucket, package):
    script = (
        f"import sys; sys.modules[{package!r}] = None\n"
        "from stopwatch_es import FileSaver\n"
        "FileSaver('best.npz')\n"
        "try:\n"
        f"    FileSaver('{bucket.url}/best.npz')\n"
        "except ImportError as error:\n"
        "    print(error)\n"
    )
    assert package in run_python("-c", script).stdout


def test_developer_configuration_is_ignored(server):
    """Each setting names an unused path of this test's own server, so a failure reaches no other host."""
    endpoint_url = f"http://127.0.0.1:{server.port}/developer"
    Path("conf.json").write_text(f'{{"s3": {{"endpoint_url": "{endpoint_url}"}}}}')
    Path("aws.ini").write_text(f"[profile work]\nendpoint_url = {endpoint_url}\n")
    script = (
        "import os, tests.conftest, fsspec\n"
        "client = fsspec.filesystem('s3').s3\n"
        "print(client.meta.endpoint_url == os.environ['AWS_ENDPOINT_URL'], client.meta.endpoint_url)\n"
        "print(os.environ['AWS_ACCESS_KEY_ID'], os.environ['AWS_EC2_METADATA_DISABLED'])\n"
    )
    settings = dict.fromkeys(
        ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"], endpoint_url
    )
    settings |= {"AWS_PROFILE": "work", "AWS_CONFIG_FILE": "aws.ini", "FSSPEC_CONFIG_DIR": "."}
    output = run_python("-c", script, AWS_ACCESS_KEY_ID="developer", **settings).stdout
    assert output.startswith("True http://127.0.0.1:") and output.endswith("dummy-access-key true\n")
    assert "developer" not in output
