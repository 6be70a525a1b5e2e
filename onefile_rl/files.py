"""Writes files so that a failure names the file, and leaves the old one whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def write(path: Path, content: str | bytes) -> None:
    try:
        path.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
    except OSError as error:  # That of a full disk has no name.
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path.parent) as drafts:
        write(drafts / path.name, content)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A folder to write in. Its files replace those of `folder` only once all are whole."""
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as drafts:
            try:
                yield Path(drafts)
            except OSError as error:
                if Path(error.filename or "").parent == Path(drafts):
                    error.filename = str(folder / Path(error.filename).name)
                raise
            targets = {path: folder / path.name for path in Path(drafts).iterdir()}
            for target in filter(Path.is_dir, targets.values()):
                raise IsADirectoryError(f"cannot write {target}: it is a folder")
            for path, target in targets.items():
                os.replace(path, target)
    except BaseException:
        if new:
            with suppress(OSError):
                folder.rmdir()
        raise
