"""Compiles kernel-source/, unchanged, into an extension module that runs on the CPU."""

import hashlib
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pybind11
from filelock import FileLock

from orbitquant.kernels.source_hash import source_files, source_hashes

ROOT = Path(__file__).resolve().parents[2]
HERE = ROOT / "tests/emulator"
BUILDS = ROOT / "build/emulator"
COMPILER = os.environ.get("CXX", "g++").split()
MODULE = "_emulator"

FLAGS = [
    *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"),
    *("-Wall", "-Wextra", "-Wno-unknown-pragmas", "-DORBITQUANT_EMULATED"),
    *(f"-I{folder}" for folder in (ROOT / "csrc", ROOT / "kernel-source", HERE)),
]
SANITIZERS = ["-fsanitize=address,alignment,bounds,shift,signed-integer-overflow", "-fno-sanitize-recover=all"]


def build(*, sanitized):
    """The module's path. Builds of other sources are deleted."""
    sources = source_files(ROOT, "_cuda")
    own = [*sorted(HERE.glob("*.h")), HERE / "scheduler.cpp", HERE / "planted.cu", ROOT / "tests/cuda/probes.cu"]
    contents = b"".join(path.read_bytes() for path in [*sources, *own, Path(__file__)])
    folder = BUILDS / hashlib.sha256(contents + sysconfig.get_config_var("SOABI").encode()).hexdigest()[:16]
    module = folder / ("sanitized.so" if sanitized else "plain.so")
    BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILDS / "lock"):
        for stale in BUILDS.iterdir():
            if stale.is_dir() and stale != folder:
                shutil.rmtree(stale)
        folder.mkdir(exist_ok=True)

        bindings = ROOT / "kernel-source/common/bindings.cpp"
        python = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        names = [f"-DORBITQUANT_MODULE={MODULE}", f'-DORBITQUANT_SOURCE_HASH="{source_hashes(ROOT, "_cuda")}"']
        _make(folder / "bindings.o", "-c", bindings, *python, *names)

        # One translation unit, so that the standard headers are read once.
        units = [path for path in [*sources, *own] if path.suffix in (".cu", ".cpp") and path != bindings]
        (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in units))
        options = ["-O1", "-g1", *SANITIZERS] if sanitized else ["-O2"]
        _make(module, "-shared", folder / "all.cpp", folder / "bindings.o", *options)
    return module


def sanitizer_environment():
    """What a Python process needs in order to load the sanitized module."""
    found = ([*COMPILER, f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    preload = " ".join(subprocess.check_output(command, text=True).strip() for command in found)
    options = "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0:malloc_context_size=0"
    return os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": options}


def is_sanitized():
    return "libasan" in os.environ.get("LD_PRELOAD", "")


def _make(target, *arguments):
    if target.exists():
        return
    partial = target.with_suffix(".partial")
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run([*COMPILER, *FLAGS, *map(str, arguments), "-o", str(partial)], check=True, env=environment)
    partial.rename(target)
