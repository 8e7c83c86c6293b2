"""Read, write and list objects in S3 and compatible services, through pyarrow.

The credentials and the endpoint come from the environment. They never appear in a message or a
manifest.
"""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import pyarrow as pa

from barstore.errors import InputError, RemoteError, SettingsError

SCHEME = "s3://"
REQUESTS_AT_ONCE = 8

_RETRIES = 7  # the first waits 25 ms, and each later one twice as long
_ADVICE = {
    "NO_SUCH_BUCKET": "its bucket does not exist; check the name, and AWS_ENDPOINT_URL",
    "NETWORK_CONNECTION": "the server does not answer; check the network, and AWS_ENDPOINT_URL",
    **dict.fromkeys(
        ("ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH"),
        "access is denied; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and "
        "the bucket's policy",
    ),
}


class S3Object(NamedTuple):
    """An object in a listing, with its size in bytes and its modification time."""

    url: str
    size: int
    modified_ns: int


def is_url(entry: object) -> bool:
    """Return whether `entry` is a string that starts with s3://."""
    return isinstance(entry, str) and entry.startswith(SCHEME)


def _path(url: str) -> str:
    """Return `bucket/key` of a URL. Raise SettingsError if the URL has anything more."""
    path = url.removeprefix(SCHEME).rstrip("/")
    if not is_url(url) or not re.fullmatch(r"[\w.-]+(/[^/]+)*", path, re.S):
        # The message does not repeat the URL, which may contain a secret key.
        raise SettingsError(
            "a URL must be s3://bucket/path and no more; credentials go in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY"
        )
    return path


def _filesystem(url: str) -> Any:
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return _connect(_path(url).partition("/")[0], settings)


@lru_cache(maxsize=8)
def _connect(bucket: str, settings: tuple[tuple[str, str], ...]) -> Any:
    """Return a bucket's filesystem. `settings` has the AWS_ variables, so a change reconnects."""
    try:
        from pyarrow.fs import AwsDefaultS3RetryStrategy, S3FileSystem, resolve_s3_region
    except ImportError:
        raise SettingsError(
            "this pyarrow was built without S3; install barstore[s3] with pip"
        ) from None
    given = dict(settings)
    endpoint = given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL")
    region = given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION")
    return S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else resolve_s3_region(bucket)),
        retry_strategy=AwsDefaultS3RetryStrategy(_RETRIES),
        request_timeout=60,
        allow_delayed_open=True,
    )


def is_request_error(error: Exception) -> bool:
    """Return whether an error from pyarrow is a failed S3 request."""
    return "AWS Error" in str(error)


def request_error(url: str, error: Exception) -> RemoteError:
    """Return the RemoteError for a failed request, with advice.

    Only the error's code is repeated, because the rest of its text may name the endpoint.
    """
    code = re.search(r"AWS Error (\w+(?: \(HTTP status \d+\))?)", str(error))
    name = code[1] if code else "NO_SUCH_BUCKET" if "not found" in str(error) else "no answer"
    other = f"the request failed ({name}); check AWS_REGION, or run this again later"
    return RemoteError(f"{url}: {_ADVICE.get(name, other)}")


@contextmanager
def _requesting(url: str) -> Iterator[Any]:
    """Yield the filesystem of `url`, and turn a failed request into a RemoteError."""
    try:
        yield _filesystem(url)
    except FileNotFoundError:
        raise
    except (OSError, pa.ArrowException) as error:
        raise request_error(url, error) from None


def open_object(url: str) -> pa.NativeFile:
    """Open an object for reading at any offset."""
    return _filesystem(url).open_input_file(_path(url))


def read(url: str, max_bytes: int) -> bytes | None:
    """Return up to `max_bytes` from the start of an object, or None if it does not exist."""
    try:
        with _requesting(url), open_object(url) as file:
            return bytes(file.read(min(max_bytes, file.size())))
    except FileNotFoundError:
        return None


def write(url: str, data: bytes) -> None:
    """Create or replace an object."""
    with _requesting(url) as files, files.open_output_stream(_path(url), None) as stream:
        stream.write(data)


def delete(url: str) -> None:
    """Delete an object."""
    with _requesting(url) as files:
        files.delete_file(_path(url))


def list_folder(url: str) -> list[S3Object]:
    """Return the objects in a folder and all its subfolders."""
    from pyarrow.fs import FileSelector, FileType

    with _requesting(url) as files:
        path = _path(url)
        found = files.get_file_info(FileSelector(path, allow_not_found=True, recursive=True))
        with suppress(OSError):  # a policy that is limited to a prefix denies this request
            if not found and files.get_file_info(path.partition("/")[0]).type == FileType.NotFound:
                raise RemoteError(f"{url}: {_ADVICE['NO_SUCH_BUCKET']}")
    return [S3Object(SCHEME + obj.path, obj.size, obj.mtime_ns) for obj in found if obj.is_file]


def fixed_part(pattern: str) -> str:
    """Return the part of a URL before the first path component with a wildcard."""
    parts = _path(pattern).split("/")
    return SCHEME + "/".join(takewhile(lambda part: not glob.has_magic(part), parts))


def list_matching(pattern: str) -> list[S3Object]:
    """Return the objects that a URL names. Raise InputError if there are none.

    The URL may be an object, a folder, or a glob pattern that matches objects or folders.
    """
    if (top := fixed_part(pattern)) == pattern and "/" in _path(top):
        with _requesting(pattern) as files:
            if (info := files.get_file_info(_path(top))).is_file:
                return [S3Object(pattern, info.size, info.mtime_ns)]
    wanted = _path(pattern).split("/")
    found = [obj for obj in list_folder(top) if _matches(_path(obj.url).split("/"), wanted)]
    if not found:
        raise InputError(f"no object matches {pattern}; check the path")
    return found


def _matches(parts: list[str], wanted: list[str]) -> bool:
    """Return whether a path, or one of its parents, matches a glob. Both are split at `/`."""
    if not wanted or not parts:
        return not wanted
    if wanted[0] == "**":
        return _matches(parts, wanted[1:]) or _matches(parts[1:], wanted)
    return fnmatchcase(parts[0], wanted[0]) and _matches(parts[1:], wanted[1:])
