"""Finds the compiled extensions. Nothing is compiled at run time."""

import importlib
from pathlib import Path
from types import ModuleType

from orbitquant.kernels.source_hash import source_hashes


class Unavailable(RuntimeError):
    """Native kernels cannot run here. The message says why."""


def load_extension(name: str) -> ModuleType:
    """Imports the extension `_cpu` or `_cuda`. In a checkout, it refuses one that was built from other sources."""
    try:
        module = importlib.import_module(f"orbitquant.{name}")
    except ModuleNotFoundError:
        remedy = "with nvcc on the PATH, or pass --device cpu" if name == "_cuda" else "with a C++ compiler"
        raise Unavailable(f"the extension {name} was not built; install the package again {remedy}") from None
    except ImportError as error:
        raise Unavailable(f"the extension {name} does not load ({error}); install the package again") from None
    root = Path(__file__).resolve().parents[1]
    if (root / "csrc").is_dir() and module.source_hash != source_hashes(root, name):
        raise Unavailable(f"the extension {name} is older than its sources; run `make build`")
    return module
