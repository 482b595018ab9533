"""Writes a bundle's contents as a folder or an archive. The same contents give the same bytes."""

import gzip
import io
import json
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from carpool.errors import SetupError, as_setup_error
from carpool_deploy.bundles.bundle import MANIFEST
from carpool_deploy.bundles.contents import Contents, Source, digest_of, size_of

_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz")
_FIRST_OF_1980 = 315532800  # This is the earliest date that zip, and so pip, can store.


def write(contents: Contents, output: Path) -> None:
    """The output appears only once it is whole, and replaces nothing but an earlier bundle."""
    is_archive = output.name.endswith(_ARCHIVE_SUFFIXES)
    if output.exists() and not _is_replaceable(output, is_archive):
        raise SetupError(f"{output} holds something that Carpool did not write; choose another -o")
    with as_setup_error(f"cannot write {output}"):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".carpool-") as scratch:
            whole = Path(scratch, "new")
            if is_archive:
                write_archive(contents, whole)
            else:
                _write_folder(contents, whole)
            if output.is_dir():
                output.rename(Path(scratch, "old"))
            whole.replace(output)


def write_archive(contents: Contents, path: Path) -> None:
    level = 1 if contents.has_weights else 9  # Weights barely shrink.
    with (
        path.open("wb") as file,
        gzip.GzipFile("", "wb", level, file, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as tar,
    ):
        for name, source in contents.files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = size_of(source), _FIRST_OF_1980
            with open_source(source) as content:
                tar.addfile(entry, content)


def open_source(source: Source) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def _write_folder(contents: Contents, folder: Path) -> None:
    for name, source in contents.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open_source(source) as content, (folder / name).open("wb") as file:
            shutil.copyfileobj(content, file)


def _is_replaceable(output: Path, is_archive: bool) -> bool:
    """Whether the output is an earlier bundle that nobody has since edited or added to."""
    try:
        if is_archive:
            with tarfile.open(output) as tar:
                return getattr(tar.next(), "name", None) == MANIFEST
        if not any(output.iterdir()):
            return True
        written = json.loads((output / MANIFEST).read_bytes())["sha256"]
        return all(
            digest_of(path) == written.get(path.relative_to(output).as_posix())
            for path in output.rglob("*")
            if path.is_file() and path != output / MANIFEST and "__pycache__" not in path.parts
        )
    except (OSError, ValueError, KeyError, tarfile.TarError):
        return False
