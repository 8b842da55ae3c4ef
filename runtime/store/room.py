"""Tells how large a download and its quantized result will be, and refuses them if the machine cannot hold them.

The needs are estimated from below, so that nothing is refused that would have worked.
"""

import math
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from orbitquant.errors import InputError, MemoryShortage
from orbitquant.files import stages_of
from orbitquant.kernels.backend import Backend
from orbitquant.runtime.engine.budget import free_bytes
from orbitquant.runtime.engine.footprint import Footprint, weight_bytes
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.store.cache_layout import copies_folder, copy_folders
from orbitquant.runtime.store.catalog import size_bytes
from orbitquant.runtime.store.disk_space import Shortage, Write, disk_shortage
from orbitquant.runtime.store.placement import Placement, check_expanded_size, missing_kernels, place
from orbitquant.runtime.store.repository import Repository
from orbitquant.runtime.store.sizes import count_weights, largest_layer_weights, ngram_table_bytes, stored_bytes
from orbitquant.runtime.support.options import DEFAULT_RECIPE, LoadOptions, default_bits
from orbitquant.runtime.support.progress import Pace, note, readable_size

_ADVISED_BITS = (5, 4.5, 4.25, 4, 3.75, 3.5, 3.25, 3)
_LEAST_POSITIONS = 1024  # A model that cannot run so many does not count as fitting.
_SAMPLED_POSITIONS = 128
_ANNOUNCED_BYTES = 10**9  # A smaller result is announced only with a download.
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Plan:
    """What is to be made of an unquantized model."""

    name: str
    recipe: str
    options: LoadOptions
    bits: float | None = None  # The mean width of the layers, if not the default.
    output: Path | None = None  # The folder for `quantize`. Without one, the result goes to the cache, and then runs.
    samples_text: bool = True  # Whether a rough copy writes the text for any calibration.

    @property
    def mean_bits(self) -> float:
        return self.bits or default_bits(self.options.calibration)

    @property
    def folder(self) -> Path:
        """Where the result is written."""
        return self.output or copies_folder()

    def smaller_plans(self) -> Iterator["Plan"]:
        """The same with ever fewer bits, in the same recipe for as long as that allows them."""
        for bits in _ADVISED_BITS:
            if self.recipe in ("w8", "none") or (self.recipe == "w4a4" and bits < 4):
                yield replace(self, recipe=DEFAULT_RECIPE, bits=bits)
            elif bits < self.mean_bits:
                yield replace(self, bits=bits)

    def command(self) -> str:
        """The command that writes this plan's result to a folder of the user's choice."""
        options = self.options
        flags = {
            "--model": self.name,
            "--revision": options.revision,
            "--adapter": options.adapter,
            "--device": None if options.device == "auto" else options.device,
            "--recipe": None if self.recipe == DEFAULT_RECIPE else self.recipe,
            "--bits": f"{self.mean_bits:g}",
            "--calibration": options.calibration,
            "--output": "DIR",
        }
        words = [word for flag, value in flags.items() if value for word in (flag, str(value))]
        return shlex.join(["orbitquant", "quantize", *words])


class Needs:
    """The disk and the memory that a plan takes for one model."""

    def __init__(self, architecture: Architecture, plan: Plan, tower_bytes: int | None = None) -> None:
        """`tower_bytes` is the vision tower's size, if the weights are at hand. It takes no memory until an image comes."""
        self._architecture = architecture
        self._tower_bytes = 2 * (architecture.tower_weights or 0) if tower_bytes is None else tower_bytes
        self._plan = plan

    def check(self, download: Write | None = None) -> None:
        """Raises InputError unless there is room for a download and the plan. If there is, it tells their sizes."""
        plan = self._plan
        if plan.output is None and plan.recipe != "none":
            check_expanded_size(self._architecture, self._placement, plan.options)
        shortage = self._memory_shortage(plan)
        if shortage:
            raise MemoryShortage(f"{shortage.cause}. {self._way_out(shortage, download)}")
        shortage = self._disk_shortage(plan, download)
        if shortage:
            raise InputError(f"{shortage.cause}. {self._way_out(shortage, download)}")

        result_bytes = self._result_bytes(plan)
        result = f"to about {readable_size(result_bytes)} in {plan.folder}"
        if download:
            fetching = f"Downloading {readable_size(download.size_bytes)} for {plan.name}"
            note(f"{fetching}, which is then quantized {result}." if result_bytes else f"{fetching}.")
        elif result_bytes >= _ANNOUNCED_BYTES:
            note(f"Quantizing {plan.name} {result}.")

    def _memory_shortage(self, plan: Plan) -> Shortage | None:
        if assumes_memory():
            return None
        result_bytes = self._result_bytes(plan)
        for device, needed in self._memory_bytes(plan).items():
            free = free_bytes(device)
            if needed > free:
                size = f"would have {readable_size(result_bytes)} once quantized, and " if result_bytes else ""
                cause = f"{plan.name} {size}needs {readable_size(needed)} of memory on {device}"
                remedy = "free some memory" if device == _HOST else "free some, or try --device cpu"
                return Shortage(f"{cause}, where {readable_size(free)} are free", remedy)
        return None

    def _disk_shortage(self, plan: Plan, download: Write | None) -> Shortage | None:
        if plan.output:
            leftovers = stages_of(plan.output)
            elsewhere = "choose another --output"
        else:
            leftovers = [folder.path for folder in copy_folders() if folder.is_leftover]
            elsewhere = "set ORBITQUANT_CACHE"
        result = Write("its quantized copy", plan.folder, self._result_bytes(plan), elsewhere, size_bytes(leftovers))
        return disk_shortage(plan.name, [download, result] if download else [result])

    def _way_out(self, shortage: Shortage, download: Write | None) -> str:
        def fits(plan: Plan) -> bool:
            return not (self._memory_shortage(plan) or self._disk_shortage(plan, download))

        plan = self._plan
        fitting = next(filter(fits, plan.smaller_plans()), None)
        if fitting is None:
            return f"No --bits would fit. Use a smaller model, or {shortage.remedy}."
        if plan.output is None:
            return f"Run `{fitting.command()}` and use DIR as the model, or {shortage.remedy}."
        other_recipe = "" if fitting.recipe == plan.recipe else " without --recipe"
        return f"Ask for --bits {fitting.mean_bits:g}{other_recipe}, or {shortage.remedy}."

    def _result_bytes(self, plan: Plan) -> int:
        if plan.recipe == "none":
            return 0
        weights = stored_bytes(self._architecture, plan.recipe, plan.mean_bits)
        return weights + self._tower_bytes + ngram_table_bytes(self._architecture)

    def _memory_bytes(self, plan: Plan) -> dict[torch.device, int]:
        """The peak on each device. The stages follow one another, and each frees what it has held."""
        device = self._placement.backend.device
        running = [] if plan.output else [self._running_bytes(plan)]
        if plan.recipe == "none":
            return {device: max(running)}

        layer_weights = largest_layer_weights(self._architecture)
        largest_table = max(count_weights([table]) for table in self._architecture.tables)
        # The writer gathers a layer's codes or a table's on the host, and copies them once.
        writing = 2 * max(layer_weights // 2, largest_table)
        stages = [*running, writing if device == _HOST else largest_table]
        if plan.options.calibration != "none":
            float_bytes = 4 if device == _HOST else 2
            stages.append(float_bytes * layer_weights)
            if plan.recipe != "w8":  # The widths are chosen by the unquantized head's predictions.
                stages.append(float_bytes * count_weights(self._architecture.head.linears))
            if plan.samples_text:
                stages.append(self._sampling_bytes(plan))
        return {_HOST: writing} | {device: max(stages)}

    def _running_bytes(self, plan: Plan) -> int:
        """What the result takes once it is loaded."""
        architecture = self._architecture
        options = plan.options
        backend = self._placement.backend
        if options.profile == "memory":  # A song model then holds one set of layers at a time.
            architecture = replace(architecture, extra_layers=())
        if plan.recipe == "none" or backend.name == "torch":
            weights = _expanded_bytes(architecture, backend)
        else:
            drafts = architecture.draft_head is not None and options.speculation
            has_coarse_head = drafts or (options.profile == "fast" and not options.full_head)
            weights = stored_bytes(architecture, plan.recipe, plan.mean_bits, coarse_head=has_coarse_head)
        positions = min(_LEAST_POSITIONS, options.max_length or architecture.context)
        return weights + self._working_bytes(backend, positions)

    def _sampling_bytes(self, plan: Plan) -> int:
        """What the rough copy takes that writes the calibration text. It has at most 4 bits."""
        backend = self._sampling_backend
        if backend.name == "torch":
            weights = _expanded_bytes(self._architecture, backend)
        else:
            bits = min(4, math.floor(plan.mean_bits))
            weights = stored_bytes(self._architecture, DEFAULT_RECIPE, bits, coarse_head=False)
        return weights + self._working_bytes(backend, _SAMPLED_POSITIONS)

    def _working_bytes(self, backend: Backend, positions: int) -> int:
        """All but the weights, and the snapshots, whose number follows the memory that is free."""
        footprint = Footprint.of(self._architecture, backend, torch.int8, quantized=True)
        return footprint.total_bytes(positions) - footprint.snapshots * footprint.snapshot_bytes

    @cached_property
    def _placement(self) -> Placement:
        return place(self._plan.options, missing_kernels(self._architecture, None))

    @cached_property
    def _sampling_backend(self) -> Backend:
        """The rough copy runs on the native kernels if it can, whichever back end the result will run on."""
        backend = self._placement.backend
        if backend.name != "torch":
            return backend
        options = replace(self._plan.options, backend="auto", dtype="bf16")
        return place(options, missing_kernels(self._architecture, None)).backend


def assumes_memory() -> bool:
    """Whether the user vouches for the memory, since swap and some file systems' caches are not counted."""
    return os.environ.get("ORBITQUANT_ASSUME_MEMORY") == "1"


def download_weights(repository: Repository, names: Sequence[str], needs: Needs | None = None) -> Path:
    """Downloads those of these files that are missing, once it is sure of the room. Returns their folder."""
    sizes = repository.missing_sizes(names)
    total = sum(sizes.values())
    download = Write("its download", repository.fetch([]), total, "set HF_HUB_CACHE")
    if total and needs:
        needs.check(download)
    elif total:
        shortage = disk_shortage(repository.name, [download])
        if shortage:
            raise InputError(f"{shortage.cause}. Use a smaller model, or {shortage.remedy}.")
        note(f"Downloading {readable_size(total)} for {repository.name}.")

    pace = Pace("Downloading", total)  # The hub's client shows the time left only for the file in hand.
    for name, size in sizes.items():
        repository.fetch([name])
        pace.advance(size)
        pace.report()
    return repository.fetch(names)


def _expanded_bytes(architecture: Architecture, backend: Backend) -> int:
    bits = 8 * backend.dtype.itemsize
    return weight_bytes(architecture, bits, bits)
