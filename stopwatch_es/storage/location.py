"""Parses a path or a URL, and selects its storage."""

import os
import re
from pathlib import Path
from typing import Any

from .base import Storage
from .local import LocalStorage
from .object_store import PACKAGE_BY_SCHEME, ObjectPath, ObjectStorage

StrPath = str | os.PathLike[str]
type Location = Path | ObjectPath


def get_storage(path: Location) -> Storage[Any]:
    """Return the storage that implements the operations on `path`."""
    return ObjectStorage() if isinstance(path, ObjectPath) else LocalStorage()


def parse_location(path: StrPath) -> Location:
    """Convert a URL to an `ObjectPath`, and any other `path` to a `Path`.

    Raises:
        ValueError: If the URL is not supported. The message omits the URL, which may contain a secret.
    """
    text = os.fspath(path)
    if not (match := re.match(r"([a-zA-Z][\w+.:-]+?):([/\\]+)([^/]*)", text)):
        return Path(text)
    scheme, separator, authority = match.groups()
    if scheme not in PACKAGE_BY_SCHEME:
        description = f"the unsupported scheme {scheme}://" if scheme.isalnum() else "an unsupported scheme"
        raise ValueError(
            f"path is a URL with {description}; pass a local path, or a URL of a store whose uploads are "
            f"known to be atomic: {', '.join(f'{name}://' for name in PACKAGE_BY_SCHEME)}"
        )
    if separator != "//" or not authority:
        raise ValueError(
            f"path is a URL that does not start with {scheme}://BUCKET; "
            "pass it as a str, since pathlib removes the second slash"
        )
    if re.search("[:@]", authority) or "?" in text or "::" in text:
        raise ValueError(
            "path is a URL with credentials, a port, a query or '::'; "
            "set credentials and the endpoint in the environment or in fsspec's configuration"
        )
    return ObjectPath(text.rstrip("/"))


def resolve_location(path: StrPath) -> Location:
    """Convert a URL to an `ObjectPath`, and any other `path` to an absolute `Path` without symlinks.

    The result is unaffected by a later chdir, and writing to it does not replace a symlink.
    """
    location = parse_location(path)
    return Path(os.path.realpath(os.path.expanduser(path))) if isinstance(location, Path) else location
