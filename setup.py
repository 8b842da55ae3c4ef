"""Builds the CPU extension always, and the CUDA one when nvcc is on the PATH. Neither links libtorch."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path()
DEFAULT_CUDA_ARCHS = "80 86 89 90 120 90-ptx"

if not (ROOT / "orbitquant/kernels").is_dir():
    sys.exit("orbitquant/kernels must be a symbolic link. Clone again with `git clone -c core.symlinks=true`.")
sources = runpy.run_path("orbitquant/kernels/source_hash.py")

# Fused multiply-adds would change the roundings that decide integers; kernels ask for them where they are harmless.
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-Wall"]
COMMON_FLAGS = ["-std=c++20", "-O3", "-DNDEBUG", "-Icsrc"]


def cuda_archs() -> list[str]:
    """ORBITQUANT_CUDA_ARCHS lists targets, such as `89 90-ptx`; `none` leaves the CUDA extension out."""
    archs = os.environ.get("ORBITQUANT_CUDA_ARCHS", DEFAULT_CUDA_ARCHS).replace(",", " ").replace(";", " ").split()
    return [] if archs == ["none"] or not shutil.which("nvcc") else archs


def nvcc_command() -> list[str]:
    """The kernels have two forms, before and from Hopper, so each is compiled once and assembled for its targets."""
    targets = []
    for number, ptx, _ in (arch.partition("-") for arch in cuda_archs()):
        form = 90 if int(number) >= 90 else 80
        targets.append(f"-gencode=arch=compute_{form},code={f'compute_{form}' if ptx else f'sm_{number}'}")
    return ["nvcc", *targets, "--fmad=false", "-Ikernel-source", f"-Xcompiler={','.join(HOST_FLAGS)}"]


class BuildNative(build_ext):
    def build_extension(self, extension: Extension) -> None:
        name = extension.name.rpartition(".")[2]
        cxx = os.environ.get("CXX", "c++").split()
        compiler = nvcc_command() if name == "_cuda" else [*cxx, *HOST_FLAGS]
        binding_flags = [
            f"-I{pybind11.get_include()}",
            f"-I{sysconfig.get_path('include')}",
            f'-DORBITQUANT_SOURCE_HASH="{sources["source_hashes"](ROOT, name)}"',
        ]
        headers = [Path(path) for path in extension.depends]

        def compile_one(source: str) -> str:
            target = Path(self.build_temp, source).with_suffix(".o")
            command = [*compiler, *COMMON_FLAGS, "-c", source, "-o", str(target)]
            command += binding_flags if source.endswith("bindings.cpp") else []
            stamp = target.with_suffix(".command")
            newest = max(path.stat().st_mtime for path in [Path(source), *headers])
            if not stamp.exists() or stamp.stat().st_mtime < newest or stamp.read_text() != repr(command):
                target.parent.mkdir(parents=True, exist_ok=True)
                subprocess.run(command, check=True)
                stamp.write_text(repr(command))
            return str(target)

        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", min(os.cpu_count() or 1, 8)))) as pool:
            objects = list(pool.map(compile_one, extension.sources))
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        linker = [*nvcc_command(), "-Xlinker=--exclude-libs,ALL"] if name == "_cuda" else [*cxx, "-pthread"]
        subprocess.run([*linker, "-shared", *objects, "-o", str(output)], check=True)


def extension(name: str) -> Extension:
    files = sources["source_files"](ROOT, name)
    units = [str(path) for path in files if path.suffix in (".cpp", ".cu")]
    return Extension(f"orbitquant.{name}", units, depends=[str(path) for path in files if str(path) not in units])


setup(
    ext_modules=[extension(name) for name in (["_cpu", "_cuda"] if cuda_archs() else ["_cpu"])],
    cmdclass={"build_ext": BuildNative},
)
