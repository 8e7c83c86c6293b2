"""S3 and its kin, through pyarrow. Credentials and the endpoint stay in the environment."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import pyarrow as pa

from barstore.errors import InputError, RemoteError, SettingsError

SCHEME = "s3://"
REQUESTS_AT_ONCE = 8

_RETRIES = 7  # after 25 ms, and then twice as long each time
_ADVICE = {
    "NO_SUCH_BUCKET": "its bucket does not exist; check the name, and AWS_ENDPOINT_URL",
    "NETWORK_CONNECTION": "the server does not answer; check the network, and AWS_ENDPOINT_URL",
    **dict.fromkeys(
        ("ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH"),
        "access is denied; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and "
        "the bucket's policy",
    ),
}


class Found(NamedTuple):
    url: str
    size: int
    modified_ns: int


def is_url(entry: object) -> bool:
    return isinstance(entry, str) and entry.startswith(SCHEME)


def _path(url: str) -> str:
    path = url.removeprefix(SCHEME).rstrip("/")
    if not is_url(url) or not re.fullmatch(r"[\w.-]+(/[^/]+)*", path, re.S):
        # Not repeated, since it may hold a key.
        raise SettingsError(
            "a URL must be s3://bucket/path and no more; credentials go in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY"
        )
    return path


def _filesystem(url: str) -> Any:
    settings = tuple(sorted(own for own in os.environ.items() if own[0].startswith("AWS_")))
    return _connect(_path(url).partition("/")[0], settings)


@lru_cache(maxsize=8)
def _connect(bucket: str, settings: tuple[tuple[str, str], ...]) -> Any:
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


def is_refusal(error: Exception) -> bool:
    return "AWS Error" in str(error)


def refusal(url: str, error: Exception) -> RemoteError:
    """With the error's code alone: the rest may name the endpoint."""
    code = re.search(r"AWS Error (\w+(?: \(HTTP status \d+\))?)", str(error))
    name = code[1] if code else "NO_SUCH_BUCKET" if "not found" in str(error) else "no answer"
    other = f"the request failed ({name}); check AWS_REGION, or run this again later"
    return RemoteError(f"{url}: {_ADVICE.get(name, other)}")


@contextmanager
def _reaching(url: str) -> Iterator[Any]:
    try:
        yield _filesystem(url)
    except FileNotFoundError:
        raise
    except (OSError, pa.ArrowException) as error:
        raise refusal(url, error) from None


def open_object(url: str) -> pa.NativeFile:
    return _filesystem(url).open_input_file(_path(url))


def read(url: str, most: int) -> bytes | None:
    """Up to this many bytes, or None if there is no such object."""
    try:
        with _reaching(url), open_object(url) as file:
            return bytes(file.read(min(most, file.size())))
    except FileNotFoundError:
        return None


def write(url: str, data: bytes) -> None:
    with _reaching(url) as files, files.open_output_stream(_path(url), None) as stream:
        stream.write(data)


def delete(url: str) -> None:
    with _reaching(url) as files:
        files.delete_file(_path(url))


def below(url: str) -> list[Found]:
    """The objects in a folder, at any depth."""
    from pyarrow.fs import FileSelector, FileType

    with _reaching(url) as files:
        path = _path(url)
        found = files.get_file_info(FileSelector(path, allow_not_found=True, recursive=True))
        if not found and files.get_file_info(path.partition("/")[0]).type == FileType.NotFound:
            raise RemoteError(f"{url}: {_ADVICE['NO_SUCH_BUCKET']}")
    return [Found(SCHEME + own.path, own.size, own.mtime_ns) for own in found if own.is_file]


def fixed_part(pattern: str) -> str:
    """Up to the first part with a wildcard."""
    parts = _path(pattern).split("/")
    return SCHEME + "/".join(takewhile(lambda own: not glob.has_magic(own), parts))


def matching(pattern: str) -> list[Found]:
    """One object, a folder's, or those that match a glob or lie in folders that do."""
    if (top := fixed_part(pattern)) == pattern and "/" in _path(top):
        with _reaching(pattern) as files:
            if (one := files.get_file_info(_path(top))).is_file:
                return [Found(pattern, one.size, one.mtime_ns)]
    wanted = _path(pattern).split("/")
    found = [own for own in below(top) if _matches(_path(own.url).split("/"), wanted)]
    if not found:
        raise InputError(f"no object matches {pattern}; check the path")
    return found


def _matches(parts: list[str], wanted: list[str]) -> bool:
    if not wanted or not parts:
        return not wanted
    if wanted[0] == "**":
        return _matches(parts, wanted[1:]) or _matches(parts[1:], wanted)
    return fnmatchcase(parts[0], wanted[0]) and _matches(parts[1:], wanted[1:])
