"""Atomic file writes."""

import gzip
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tierwise.core.errors import UsageError


@contextmanager
def open_atomic_writer(path: Path, private: bool = True) -> Iterator[Callable[[bytes], object]]:
    """Yield a write function. `private` sets mode 0600; a `.gz` suffix enables gzip."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tierwise-") as directory:
            temporary_path = Path(directory, path.name)
            temporary_path.touch(mode=0o600 if private else 0o666)
            is_gzip = path.suffix.lower() == ".gz"
            with (
                gzip.open(temporary_path, "wb", compresslevel=3)
                if is_gzip
                else temporary_path.open("wb") as file
            ):
                yield file.write
            temporary_path.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
