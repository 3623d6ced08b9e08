"""Write files atomically."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


def check_writable(directory: Path) -> None:
    """Raise the error that creating and writing to ``directory`` would, and leave no file."""
    directory = directory.resolve()
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    with TemporaryDirectory(prefix=".scstab-", dir=existing) as scratch:
        probe = Path(scratch, directory.relative_to(existing), "probe")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_text("An empty file would fit on a full disk.")


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yield a scratch directory, whose files move into ``directory`` if no error is raised."""
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".scstab-", dir=directory) as scratch:
        yield Path(scratch)
        for path in Path(scratch).iterdir():
            path.replace(directory / path.name)
