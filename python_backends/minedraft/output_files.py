"""Writes a command's result to a file, without harming its input or an earlier result."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from minedraft.errors import MineDraftError

_OPEN_FILES = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")  # these name a descriptor, which cannot be replaced


def check_outputs(outputs: Sequence[Path], source: str | None) -> None:
    """Raises if a file cannot be written, is named twice, or is the input `source`. It changes no file."""
    inputs = [Path("/dev/stdin" if source == "-" else source)] if source else []
    for index, path in enumerate(outputs):
        target = Path(os.path.realpath(path))
        if path.is_dir() or not (path.exists() or target.parent.is_dir()):
            raise MineDraftError(f"Cannot write '{path}': it must be a file in a folder that exists.")
        if not os.access(path if path.exists() else target.parent, os.W_OK):
            raise MineDraftError(f"Cannot write '{path}': it is read-only.")
        if any(_is_same_file(path, each) for each in inputs):
            raise MineDraftError(f"Cannot write '{path}': it is the file of prompts. Choose another name.")
        if any(_is_same_file(path, each) for each in outputs[:index]):
            raise MineDraftError(f"Cannot write '{path}': it is named for two outputs.")


@contextlib.contextmanager
def replacing(path: Path, *, keep_partial: bool = False) -> Iterator[Path]:
    """Yields the file to write. If `path` has content, that is another file, which replaces it when the block ends.

    If the block raises, `path` keeps its content. With `keep_partial` the other file stays too, and the error names it.
    """
    written, existed = path, os.path.lexists(path)
    try:
        if path.is_file() and path.stat().st_size and not str(path).startswith(_OPEN_FILES):
            written = _new_file_beside(path.resolve())
        yield written
        if written != path:
            shutil.copymode(path, written)
            shutil.move(written, path.resolve())
    except BaseException as error:
        note = ""
        if written != path or not existed:
            if not (keep_partial and written.is_file() and written.stat().st_size):
                with contextlib.suppress(OSError):
                    written.unlink()
            elif written != path:
                note = f"'{path}' is unchanged, and the new lines are in '{written}'."
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            raise MineDraftError(f"Cannot write '{path}': {error.strerror or error}. {note}".strip()) from None
        if note:
            print(note, file=sys.stderr)
        raise


def _new_file_beside(path: Path) -> Path:
    """Creates an empty file with the same suffix, in the same folder unless that is read-only."""
    folder = path.parent if os.access(path.parent, os.W_OK) else None
    descriptor, name = tempfile.mkstemp(path.suffix, f"{path.stem[:50]}.partial-", folder)
    os.close(descriptor)
    return Path(name)


def _is_same_file(first: Path, second: Path) -> bool:
    """Devices and pipes never count: nothing is lost if two outputs go to /dev/null."""
    if first.exists() and second.exists():
        return first.is_file() and first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)
