"""Writes a model's n-gram tables, each into a file of its own."""

import contextlib
from pathlib import Path

from orbitquant.formats.checkpoint_writer import CheckpointWriter
from orbitquant.formats.ngram_rows import write_rows
from orbitquant.runtime.network.ngram_table import NgramTable
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support.progress import progress


def write_ngram_tables(source: ModelFolder, folder: Path, file_mode: int, writer: CheckpointWriter) -> None:
    """The tables' hashes and seeds go to the writer, so that every load checks them with the weights."""
    for number, spec in enumerate(source.architecture.ngram_tables, start=1):
        table = NgramTable(spec, source.checkpoint)
        path = folder / f"ngrams-{number:05d}.safetensors"
        path.touch(0o600)
        with progress("Quantizing the n-gram table", spec.rows) as advance:
            tensors = write_rows(table.rows, table.module, path, advance)
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            path.chmod(file_mode)
        for name, tensor in (table.hash_tensors | tensors).items():
            writer.add_tensor(name, tensor)
