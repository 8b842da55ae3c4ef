"""What every benchmark shares: its flags, fair timing, and a report that names the machine."""

import argparse
import json
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from orbitquant.files import write_json
from orbitquant.kernels.backend import Backend
from orbitquant.kernels.graph import synchronize
from orbitquant.kernels.host import default_threads
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.rms_quant import Activations
from orbitquant.method.weights import Weight
from orbitquant.runtime.cli.output import print_table
from orbitquant.runtime.store.placement import place
from orbitquant.runtime.support import environment
from orbitquant.runtime.support.options import LoadOptions

Row = Mapping[str, Any]
Figures = Mapping[str, float]

LARGER_THAN_CACHE_MB = 512


def parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the flags that every benchmark takes."""
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    flags.add_argument("--device", default="auto", help="auto, cpu or cuda")
    flags.add_argument("--threads", type=int, default=default_threads(), help="CPU threads")
    flags.add_argument("--runs", type=int, default=5, help="interleaved runs, of which the median counts")
    flags.add_argument("--sweep-mb", type=int, default=LARGER_THAN_CACHE_MB, help="more than any cache holds")
    flags.add_argument("--json", type=Path, help="write the JSON here instead of printing it")
    return flags


def native_backend(arguments: argparse.Namespace) -> Backend:
    """The kernels for the device and the threads that the flags ask for."""
    torch.set_num_threads(arguments.threads)
    return place(LoadOptions(device=arguments.device, backend="native", threads=arguments.threads), []).backend


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """The mean time of the work, including what it has queued on the device."""
    synchronize(device)
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize(device)
    return (time.perf_counter() - began) / repeats


def interleaved(contenders: Mapping[str, Callable[[], Figures]], runs: int) -> dict[str, dict[str, float]]:
    """Each contender's median figures. They take turns, so drift hits all alike; the first turn only warms up."""
    turns = [{name: measure() for name, measure in contenders.items()} for _ in range(runs + 1)][1:]
    return {
        name: {key: statistics.median(turn[name][key] for turn in turns) for key in turns[0][name]}
        for name in contenders
    }


def bandwidth_probe(backend: Backend, sweep_mb: int) -> Callable[[], Figures]:
    """A contender that only reads memory: the fastest of torch's sum, its matrix-vector product and our INT8 one."""
    device = backend.device
    width = 4096
    rows = (sweep_mb << 20) // width
    if device.type == "cuda":  # A GPU would read less too quickly to time it.
        rows *= 8
    table = torch.ones(rows, width // 4, device=device)
    matrix = backend.matrix(Weight(torch.ones(rows, width, dtype=torch.int8, device=device), width, torch.ones(rows)))
    x = Activations(torch.ones(1, width, dtype=torch.int8, device=device), table[0, :1], width)
    readers = table.sum, lambda: table @ table[0], backend.record([Matmul(x, matrix, table.new_empty(1, rows))])
    return lambda: {"GB/s": table.nbytes / min(seconds(read, device, 3) for read in readers) / 1e9}


def resident_bytes(field: str = "VmRSS", process: int | str = "self") -> int:
    """A process's memory now, or with VmHWM its peak."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    assert found
    return 1024 * int(found[1])


def in_fresh_process(work: Callable[..., Any], *arguments: object) -> Any:
    """Runs a function in a new process, so that the peak of its memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


class Report:
    """Prints each table as it is added, and all of them as JSON at the end."""

    def __init__(self, arguments: argparse.Namespace, backend: Backend) -> None:
        self._path = arguments.json
        self._content: dict[str, Any] = {
            "arguments": json.loads(json.dumps(vars(arguments) | {"json": None}, default=str)),
            "hardware": environment.hardware(backend),
            "versions": environment.versions(),
            "build": environment.build(),
            "tables": {},
        }
        print_table("Machine", (), self._content["hardware"].items())

    def table(self, title: str, rows: Sequence[Row]) -> None:
        self._content["tables"][title] = rows
        columns = list(dict.fromkeys(key for row in rows for key in row))
        print_table(title, columns, ([row.get(key) for key in columns] for row in rows))
        if self._path:
            write_json(self._path, self._content)

    def finish(self) -> None:
        if not self._path:
            print(json.dumps(self._content))
