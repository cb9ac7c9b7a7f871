"""Keeps tests and benchmarks away from real object stores. Imports only the standard library."""

import os
import sys


def isolate_cloud_configuration(port):
    """Direct all S3 requests of this process and its children to 127.0.0.1:`port`, with dummy credentials.

    A developer's profiles, configuration files, service-specific endpoints and proxies are ignored.
    """
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    proxy_exceptions = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if proxy_exceptions != "*":
        proxy_exceptions = f"127.0.0.1,{proxy_exceptions}".rstrip(",")
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="dummy-access-key",
        AWS_SECRET_ACCESS_KEY="dummy-secret-key",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        FSSPEC_CONFIG_DIR=os.devnull,
        NO_PROXY=proxy_exceptions,
        no_proxy=proxy_exceptions,
    )
    if fsspec_config := sys.modules.get("fsspec.config"):  # fsspec reads its configuration on import
        fsspec_config.conf.clear()
