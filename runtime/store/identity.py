"""Names a loaded model by all that decides its cache's bits, so that it finds on disk only what it would compute."""

import hashlib
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np
import torch

from orbitquant import runtime
from orbitquant.formats.quantized_format import QuantizedCheckpoint
from orbitquant.kernels.backend import Backend
from orbitquant.kernels.cuda import CudaBackend
from orbitquant.kernels.extensions import load_extension
from orbitquant.notes import code_digest, digest_of
from orbitquant.runtime.engine.disk.layout import DIGEST_DIGITS
from orbitquant.runtime.engine.options import EngineOptions
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.store.cache_layout import label_of
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support import environment


def model_identity(name: str, folder: ModelFolder, loader: Loader, options: EngineOptions) -> str:
    """The model's label and a digest, fit for a folder's name. The weights must have been loaded from `folder`."""
    facts = {
        "weights": _weights(folder),
        "config": folder.settings,
        "images": asdict(folder.image_configs),
        "activations": asdict(loader.activations),
        "fuse_rms_quant": loader.fuse_rms_quant,
        "cache": str(options.cache_dtype),
        "attention": options.layout.name,
        "backend": _arithmetic(loader.backend, options),
        "code": [code_digest(), _runtime_digest()],
        "libraries": environment.versions() | {"numpy": np.__version__},
    }
    return f"{label_of(name)}-{digest_of(facts)[:DIGEST_DIGITS]}"


def _weights(folder: ModelFolder) -> object:
    """The digests of the weights that run. Their source's would not do: quantizing it again may give other codes.

    A manifest covers the vision tower too: it lists its shards, or else the source and the adapter that it is read from.
    """
    if isinstance(folder.checkpoint, QuantizedCheckpoint):
        return folder.checkpoint.manifest
    return folder.read_digests()


def _arithmetic(backend: Backend, options: EngineOptions) -> dict[str, object]:
    """What decides how a back end computes. The CPU kernels give the same bits on any CPU, with any threads."""
    facts: dict[str, object] = {"name": backend.name, "dtype": str(backend.dtype)}
    if backend.name == "torch":
        facts["hardware"] = [environment.hardware(backend), torch.backends.cpu.get_cpu_capability()]
        facts["threads"] = options.torch_threads
    elif isinstance(backend, CudaBackend):
        facts["hardware"] = environment.hardware(backend)
        facts["tuning"] = asdict(backend.tuning)
        facts["kernels"] = load_extension("_cuda").source_hash
    else:
        facts["kernels"] = load_extension("_cpu").source_hash
    return facts


@cache
def _runtime_digest() -> str:
    """Identifies the code that loads the weights, fills the cache and writes its files."""
    paths = sorted(Path(runtime.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
