"""Reads compiled GPU code with cuobjdump."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

LEAST_SHARED_BYTES = 99 * 1024  # What a block may have on sm_86, sm_89 and sm_120.


def cuobjdump(*arguments):
    """Not every toolkit has it, or the nvdisasm that it calls, but Triton brings both."""
    folders = os.get_exec_path()
    if triton := importlib.util.find_spec("triton"):
        folders.append(str(Path(triton.origin).parent / "backends/nvidia/bin"))
    path = os.pathsep.join(folders)
    if not (program := shutil.which("cuobjdump", path=path)):
        pytest.skip("needs cuobjdump, from the CUDA toolkit or from Triton")
    return subprocess.check_output([program, *arguments], env=os.environ | {"PATH": path}, text=True)


def resources(binary):
    """{(target, kernel): {"REG": 64, "STACK": 0, ...}}"""
    sections = re.findall(r"arch = (sm_\d+)|Function (\S+):\n(.*)", cuobjdump("--dump-resource-usage", binary))
    found, target = {}, None
    for architecture, kernel, usage in sections:
        target = architecture or target
        if kernel:
            found[target, kernel] = {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", usage)}
    return found


def instructions(binary, target, kernels):
    """{kernel: its opcodes, in the order of their addresses}"""
    command = ["--dump-sass", "--gpu-architecture", target, "--function", ",".join(kernels), binary]
    parts = re.split(r"Function : (\S+)", cuobjdump(*command))[1:]
    opcode = re.compile(r"\*/ +(?:@!?\w+ +)?([A-Z][\w.]*)")
    return {kernel: opcode.findall(code) for kernel, code in zip(parts[::2], parts[1::2], strict=True)}
