"""A file or a folder, on this machine or in S3."""

import gzip
import hashlib
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from carpool.errors import SetupError
from carpool.platform.units import MIB
from carpool_deploy.aws.account import Account, as_aws_error

_GZIP_MAGIC = b"\x1f\x8b"
_S3_READ_BYTES = 8 * MIB


class Entry(NamedTuple):
    name: str
    size: int
    version: str


class Location:
    """Plain data, so that a Ray task can read it too."""

    def __init__(self, location: str) -> None:
        self.is_s3 = location.startswith("s3://")
        self.location = location if self.is_s3 else str(Path(location).expanduser().absolute())
        self.bucket, _, self.key = location.removeprefix("s3://").partition("/")

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.location.rstrip('/')}/{name}")

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.location.lower().removesuffix(".gz")).suffix

    def version(self) -> str | None:
        """Changes when the file's content does. `None` if there is no such file."""
        if self.is_s3:
            head = self.key and s3().find("s3", "head_object", Bucket=self.bucket, Key=self.key)
            return head["ETag"] if head and not self.key.endswith("/") else None
        if not Path(self.location).is_file():
            return None
        with Path(self.location).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def entries(self) -> Iterator[Entry]:
        """The files under a folder, by name."""
        if not self.is_s3:
            yield from _walk(Path(self.location), "")
            return
        prefix = f"{self.key.rstrip('/')}/" if self.key else ""
        with as_aws_error(f"listing {self}"):
            pages = s3().client("s3").get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self.bucket, Prefix=prefix):
                for item in page.get("Contents", []):
                    yield Entry(item["Key"].removeprefix(prefix), item["Size"], item["ETag"])

    def read(self) -> bytes:
        if not self.is_s3:
            return Path(self.location).read_bytes()
        with as_aws_error(f"reading {self}"):
            return bytes(
                s3().call("s3", "get_object", Bucket=self.bucket, Key=self.key)["Body"].read()
            )

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Unzipped, whatever its name says."""
        raw = _S3File(self.bucket, self.key) if self.is_s3 else io.FileIO(self.location)
        with io.BufferedReader(raw, _S3_READ_BYTES if self.is_s3 else MIB) as file:
            unzipped: Any = gzip.open(file) if file.peek(2).startswith(_GZIP_MAGIC) else file  # noqa: SIM115
            try:
                yield unzipped
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise SetupError(f"{self} is damaged or cut short: {error}") from None


@cache
def s3() -> Account:
    return Account(default_region="us-east-1")


def _walk(folder: Path, prefix: str, above: tuple[Path, ...] = ()) -> Iterator[Entry]:
    if (real := folder.resolve()) in above:  # A link back up would repeat every file.
        return
    for name in sorted(os.listdir(folder)) if folder.is_dir() else ():  # noqa: PTH208
        if (path := folder / name).is_dir():
            yield from _walk(path, f"{prefix}{name}/", (*above, real))
        else:
            facts = path.stat() if path.exists() else path.lstat()
            yield Entry(prefix + name, facts.st_size, str(facts.st_mtime_ns))


class _S3File(io.RawIOBase):
    """Read in ranges: one connection would time out while the model works, and Parquet seeks."""

    def __init__(self, bucket: str, key: str) -> None:
        head = s3().call("s3", "head_object", Bucket=bucket, Key=key)
        self._request = {"Bucket": bucket, "Key": key, "IfMatch": head["ETag"]}
        self._size: int = head["ContentLength"]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (end := min(self._size, self._position + len(buffer))) <= self._position:
            return 0
        with as_aws_error(f"reading {self._request['Key']}"):
            span = f"bytes={self._position}-{end - 1}"
            data = s3().call("s3", "get_object", **self._request, Range=span)["Body"].read()
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
