"""Keeps a model's matrices on disk as the CPU kernels read them, so that a load only has to copy them."""

import contextlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.files import staged_folder
from orbitquant.kernels.backend import NativeBackend
from orbitquant.kernels.matrix import Format, Matrix
from orbitquant.notes import code_digest, read_note, remembered_sha256, write_note
from orbitquant.runtime.network.projection import Packer
from orbitquant.tensor_files import TensorFiles
from orbitquant.weights import Weight

_TENSORS, _CONTENTS = "matrices.safetensors", "contents.json"
_LEAST_SPARE_BYTES = 1 << 30  # Of the disk, after writing.


class CachedPacker(Packer):
    """Takes each matrix from a folder in the cache. What is not there is packed as usual, for `save` to write."""

    def __init__(self, backend: NativeBackend, folder: Path) -> None:
        super().__init__(backend)
        self._native, self._folder = backend, folder
        self._used: dict[str, Matrix | Tensor] = {}
        self._missed = False
        self._stored: dict[str, Any] = {}
        contents = read_note(folder / _CONTENTS) or {}
        with contextlib.suppress(OSError):
            if contents.get("code") == code_digest() and contents["sha256"] == remembered_sha256(folder / _TENSORS):
                self._files = TensorFiles([folder / _TENSORS])
                self._stored = json.loads(safe_open(folder / _TENSORS, "pt").metadata()["forms"])

    def matrix(self, name: str, make: Callable[[], Weight]) -> Matrix:
        if name not in self._stored:
            self._missed, matrix = True, super().matrix(name, make)
        else:
            (format, rows, columns, codebook), words = self._stored[name], self._files.mapped(f"{name}.data")
            data = self._native.allocate_words(words.numel()).view(words.shape).copy_(words)
            groups = self._files[f"{name}.group_scales"] if format == Format.INT8_GROUPS else None
            scales, layout = self._files[f"{name}.scales"], self._native.layout
            matrix = Matrix(data, scales, groups, Format(format), rows, columns, tuple(codebook), layout)
        self._used[name] = matrix
        return matrix

    def vector(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        self._missed |= name not in self._stored
        vector = self._files[name] if name in self._stored else make()
        self._used[name] = vector
        return vector

    def save(self) -> None:
        """Writes the folder if it lacked anything. A full or read-only disk only costs time at the next load."""
        tensors, forms = {}, dict[str, Any]()
        for name, used in self._used.items():
            if isinstance(used, Tensor):
                tensors[name], forms[name] = used, None
                continue
            forms[name] = used.format, used.rows, used.columns, used.codebook
            parts = {"data": used.data, "scales": used.scales, "group_scales": used.group_scales}
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items() if tensor is not None}
        with contextlib.suppress(OSError, SafetensorError, InputError):
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            spare = shutil.disk_usage(self._folder.parent).free - sum(tensor.nbytes for tensor in tensors.values())
            if self._missed and spare > _LEAST_SPARE_BYTES:
                with staged_folder(self._folder, lambda _: [_TENSORS]) as stage:
                    save_file(tensors, stage / _TENSORS, {"forms": json.dumps(forms)})
                digest = remembered_sha256(self._folder / _TENSORS)
                write_note(self._folder / _CONTENTS, {"code": code_digest(), "sha256": digest})
