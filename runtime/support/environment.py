"""Describes the software and hardware in use, to report beside a measurement."""

import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from orbitquant.files import sha256
from orbitquant.kernels.backend import Backend
from orbitquant.kernels.cpu import CpuBackend
from orbitquant.kernels.extensions import Unavailable, load_extension


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    """The versions of Python and of the libraries that decide a result. One that is not installed has None."""
    names = ("orbitquant-runtime", "torch", "transformers", "triton")
    return {name: installed_version(name) for name in names} | {"python": platform.python_version()}


def build() -> dict[str, dict[str, str]]:
    """For each extension, a hash of every source folder and of the binary, or why it is missing."""

    def hashes(name: str) -> dict[str, str]:
        try:
            module = load_extension(name)
        except Unavailable as error:
            return {"unavailable": str(error)}
        folders = dict(entry.split(":") for entry in module.source_hash.split("+"))
        return folders | {"binary": sha256(Path(str(module.__file__)))[:12]}

    return {name: hashes(f"_{name}") for name in ("cpu", "cuda")}


def hardware(backend: Backend) -> dict[str, object]:
    """The back end's name, its device and the instructions that it uses."""
    description: dict[str, object] = {"backend": backend.name, "device": device_name(backend.device)}
    if isinstance(backend, CpuBackend):
        description |= {"instructions": backend.instruction_set, "threads": backend.threads}
    elif backend.device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(backend.device)
        description["instructions"] = f"sm_{major}{minor}"
    return description


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        named = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.MULTILINE)
        if named:
            return named[1]
    return platform.machine()
