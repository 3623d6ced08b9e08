"""Read an AnnData file lazily, and write one without crashing on a full disk."""

import io
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import anndata
import h5py
from anndata import AnnData

from .._core.libraries import defer_interrupts

_LARGE_SLOTS = ("X", "layers", "raw", "obsm", "varm", "varp")
_MAX_METADATA_BYTES = 2**16
"""The size of the largest metadata block, such as a string heap, that HDF5 reads back."""
_MAX_LOADED_COLUMNS = 256
"""An ``.obsm`` entry with more columns is more likely measurements than coordinates."""


@contextmanager
def open_adata(path: Path) -> Iterator[AnnData]:
    """Open an .h5ad file or a .zarr directory. Expression is loaded only when it is read."""
    with ExitStack() as stack:
        try:
            with warnings.catch_warnings():
                # anndata converts old layouts in memory, and the file is never rewritten.
                warnings.simplefilter("ignore", anndata.OldFormatWarning)
                warnings.filterwarnings("ignore", "Moving element from .uns", FutureWarning)
                warnings.filterwarnings("ignore", ".* names are not unique")
                adata = _read_lazily(path, stack)
        except Exception as error:
            raise ValueError(
                f"Cannot read {path} as an AnnData ({error}). Save the cells with adata.write_h5ad."
            ) from error
        yield adata


def _read_lazily(path: Path, stack: ExitStack) -> AnnData:
    if path.is_dir():
        import zarr

        root = zarr.open_group(path, mode="r")
    else:
        root = stack.enter_context(h5py.File(path))
        if isinstance(root["obs"], h5py.Dataset):  # the layout before anndata 0.7
            return anndata.read_h5ad(path)
    slots: dict[str, Any] = {
        slot: _read_node_lazily(root[slot], slot)
        if slot in _LARGE_SLOTS
        else anndata.io.read_elem(root[slot])
        for slot in {"obs", *root}
    }
    return AnnData(**slots)


def _read_node_lazily(node: Any, slot: str) -> Any:
    """Leave matrices on disk. Backed mode covers only ``.X``; ``read_lazy`` needs dask."""
    is_group, encoding = hasattr(node, "keys"), node.attrs.get("encoding-type")
    if is_group and encoding in ("dict", "raw", None):
        return {key: _read_node_lazily(node[key], slot) for key in node}
    if encoding in ("csr_matrix", "csc_matrix", "array", None):
        matrix = anndata.io.sparse_dataset(node) if is_group else node
        if len(matrix.shape) == 2 and (slot != "obsm" or matrix.shape[1] > _MAX_LOADED_COLUMNS):
            return matrix
    return anndata.io.read_elem(node)


def write_adata(adata: AnnData, path: Path) -> None:
    """Write as ``write_h5ad`` does, but raise ``OSError`` on a full disk, where that segfaults."""
    # Ctrl-C in the middle of a write would reach HDF5 as a failure too.
    with defer_interrupts() as failures, _ErrorCollectingFile(path, failures) as file:
        try:
            _write_slots(adata, file)
        except Exception as error:
            failures.append(error)  # the first is raised, of which later ones may be the effect


def _write_slots(adata: AnnData, file: _ErrorCollectingFile) -> None:
    def write_unless_failed(write: Any, *arguments: Any, dataset_kwargs: Any, **_: Any) -> None:
        if not file.failures:
            write(*arguments, dataset_kwargs=dataset_kwargs)

    adata.strings_to_categoricals()
    with h5py.File(file, "w") as root:
        anndata.experimental.write_dispatched(root, "/", adata, write_unless_failed)
        for slot in ("X", "raw"):
            # write_h5ad leaves these out when they are None, and older readers rely on that.
            if slot in root and getattr(adata, slot) is None:
                del root[slot]


class _ErrorCollectingFile(io.FileIO):
    """A file that appends its errors to ``failures``, and writes nothing after the first.

    HDF5 reads its metadata back, so from then on small blocks are kept in memory.
    """

    def __init__(self, path: Path, failures: list[BaseException]) -> None:
        super().__init__(path, "w+")
        self.failures = failures
        self._unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any, /) -> int:
        remaining = block = memoryview(data).cast("B")
        while remaining and not self.failures:
            try:
                remaining = remaining[super().write(remaining) :]
            except OSError as error:
                self.failures.append(error)
        if remaining and len(block) <= _MAX_METADATA_BYTES:
            self._unwritten.append((self.tell(), bytes(remaining)))
        return len(block)

    def readinto(self, buffer: Any, /) -> int:
        start, target = self.tell(), memoryview(buffer).cast("B")
        n_read = super().readinto(target) or 0
        target[n_read:] = bytes(len(target) - n_read)
        for offset, data in self._unwritten:
            first, last = max(start, offset), min(start + len(target), offset + len(data))
            if first < last:
                target[first - start : last - start] = data[first - offset : last - offset]
        return len(target)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failures.append(error)
            return 0
