"""One quantization run, from the source model to a folder that is written whole or not at all."""

import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError

from orbitquant.errors import InputError, one_line
from orbitquant.files import staged_folder
from orbitquant.formats.checkpoint import Linear
from orbitquant.formats.checkpoint_writer import CheckpointWriter
from orbitquant.formats.manifest import is_weight_file
from orbitquant.kernels.backend import Backend
from orbitquant.method.weights import Weight
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.quantize.calibration import Calibration
from orbitquant.runtime.quantize.methods import METHODS
from orbitquant.runtime.quantize.nearest import NearestRounding
from orbitquant.runtime.quantize.ngram_tables import write_ngram_tables
from orbitquant.runtime.quantize.rough_copy import RoughRounding, text_of_rough_copy
from orbitquant.runtime.quantize.samples import BUDGETS, split_text
from orbitquant.runtime.quantize.widths import choose_widths
from orbitquant.runtime.store.folder import ModelFolder, adapter_digests
from orbitquant.runtime.store.image_configs import restore_image_configs
from orbitquant.runtime.store.placement import missing_kernels, place
from orbitquant.runtime.store.sizes import count_weights
from orbitquant.runtime.store.stacking import write_weights
from orbitquant.runtime.support.options import LoadOptions, default_bits
from orbitquant.runtime.support.progress import progress
from orbitquant.runtime.text.prompts import Prompter

_LARGEST_8_BIT_DRAFT = 500_000_000  # Weights.
_QUICKLY_MEASURED = 2  # The sequences on which outliers are found, and from which `quick` estimates the costs.


@dataclass(frozen=True)
class QuantizeJob:
    """Quantizes a text model with a recipe and an amount of calibration."""

    source: ModelFolder
    recipe: str
    calibration: str
    options: LoadOptions  # Only the device and the threads matter.
    text: str | None = None  # Text to calibrate on, instead of text sampled from the model.
    bits: float | None = None  # The mean width of the layers' codes, from 3 to 5, if not the default.

    @property
    def mean_bits(self) -> float:
        """The mean width of the layers' codes, with its default filled in."""
        return self.bits or default_bits(self.calibration)

    def write(self, target: Path, make_room: Callable[[Path], Sequence[str]]) -> None:
        """Writes the folder whole or not at all. `make_room` is called if it exists by the end; see `staged_folder`."""
        source = self.source
        if source.quantized:
            raise InputError(f"{source.name} is quantized already. Start from the unquantized model.")
        if target.is_relative_to(source.path) or source.path.is_relative_to(target):
            raise InputError(f"{target} overlaps the source model, which is never changed. Choose another place.")
        if source.architecture.tower_weights is not None and source.blindness:
            warnings.warn(f"the result will not see images: {source.blindness}", stacklevel=1)
        try:
            with staged_folder(target, make_room) as stage:
                self.write_files(stage)
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot write {target} ({one_line(error)}). Check the free space and rights.") from None

    def write_files(self, folder: Path) -> None:
        """Writes the quantized model into an empty folder. It fails if the source changes meanwhile."""
        source = self.source
        source.read_digests()
        try:
            for name, path in source.companions().items():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / name)
            restore_image_configs(folder, source.image_configs)
            source.check_unchanged()
            file_mode = self._weight_file_mode(folder)
            writer = CheckpointWriter(folder, file_mode)
            write_ngram_tables(source, folder, file_mode, writer)  # A damaged one then fails before the slow work.
            write_weights(writer, source.architecture, self.weights())
            for name in source.architecture.shapes():
                writer.add_tensor(name, source.checkpoint.tensor(name))
            if source.tower:
                source.tower.write(writer)
            writer.finish(self._description(writer.module_bytes) | self._tower_description())
        except Exception:
            source.check_unchanged()  # A half-written source can cause any error, and is then the true cause.
            raise
        source.check_unchanged()

    def _weight_file_mode(self, folder: Path) -> int:
        """The mode of new files in the folder, less the rights that other users lack on the source's weights."""
        mode = folder.stat().st_mode & 0o666
        for path in self.source.stamps:
            if is_weight_file(path.name):
                mode &= path.stat().st_mode | 0o600
                mode &= path.parent.stat().st_mode | 0o600
        return mode

    def _description(self, module_bytes: dict[str, int]) -> dict[str, object]:
        """The manifest's keys that tell what the model is, and how it was made."""
        source = self.source
        digests = {path.name: source.digests[path.name] for path in source.checkpoint.files.paths}
        origins = {"source": {"name": source.base.name, "revision": source.base.commit, "files": digests}}
        adapter = source.adapter
        if adapter:
            origins["adapter"] = {"name": adapter.name, "revision": adapter.commit, "files": adapter_digests(adapter)}
        calibration_text = None
        if self.text:
            calibration_text = "given"
        elif self._amount != "none":
            calibration_text = "sampled"
        return {
            **origins,
            "makes": source.makes,
            "draft_head": source.architecture.draft_head is not None,
            "recipe": self.recipe,
            "bits": 8 if self.recipe == "w8" else self.mean_bits,
            "calibration": self.calibration,
            "calibration_text": calibration_text,
            "bytes_per_token": sum(module_bytes[linear.name] for linear in source.architecture.linears_of_a_step()),
        }

    def _tower_description(self) -> dict[str, object]:
        """The manifest's keys for a model whose config describes a vision tower."""
        source = self.source
        if source.architecture.tower_weights is None:
            return {}
        if source.has_tower:
            return {"tower": True}
        return {"tower": False, "tower_problem": source.tower_problem}

    def weights(self) -> Iterator[tuple[Linear, Weight]]:
        """Yields every quantized matrix as soon as it is ready."""
        source = self.source
        nearest = self._nearest_rounding()
        if self._amount == "none":
            yield from self._uncalibrated_weights(nearest)
        else:
            yield from self._calibrated_weights(nearest)
        if source.architecture.draft_head:
            yield from nearest.draft_head_weights(source.architecture.draft_head)

    def write_draft_head(self, writer: CheckpointWriter) -> None:
        """Writes just the source's draft head, with the bits that `write_files` gives it."""
        source = self.source
        head = source.architecture.draft_head
        assert head
        write_weights(writer, source.architecture, self._nearest_rounding().draft_head_weights(head))
        for name in head.shapes():
            writer.add_tensor(name, source.checkpoint.tensor(name))
        source.check_unchanged()

    def _nearest_rounding(self) -> NearestRounding:
        return NearestRounding(self.source.checkpoint, self.source.architecture, self.recipe, self._fastest_backend([]))

    def _uncalibrated_weights(self, nearest: NearestRounding) -> Iterator[tuple[Linear, Weight]]:
        architecture = self.source.architecture
        for layers in (architecture.layers, architecture.extra_layers):
            nearest.widths |= choose_widths(layers, self.mean_bits, costs={})
        linears = list(architecture.without_draft_head().linears())
        with progress(f"Quantizing to {self.recipe}", len(linears)) as advance:
            for linear in linears:
                yield linear, nearest.weight(linear)
                advance(1)

    def _calibrated_weights(self, nearest: NearestRounding) -> Iterator[tuple[Linear, Weight]]:
        architecture = self.source.architecture
        is_thorough = METHODS[self._amount].thorough
        sequences = self._sequences()
        positions = max(map(len, sequences))
        calibration = self._calibration(nearest)
        with progress("Measuring the layers", 3 * len(architecture.layers)) as advance:
            samples = calibration.embed(sequences)
            yield from calibration.layer_inputs(samples)
            calibration.find_outliers(samples[:_QUICKLY_MEASURED], advance)
            measured = samples if is_thorough else samples[:_QUICKLY_MEASURED]
            calibration.choose_widths(architecture.layers, measured, advance, weigh_tokens=is_thorough)
        with progress(f"Quantizing to {self.recipe}", len(architecture.layers) + 1) as advance:
            for layer in architecture.layers:
                yield from calibration.layer(layer, samples, positions).items()
                advance(1)
            yield from calibration.head(samples).items()
            if not architecture.tied:
                yield architecture.embedding, nearest.weight(architecture.embedding)
            advance(1)

    @property
    def _amount(self) -> str:
        """The amount of calibration that is really spent. At 8 bits, more than `quick` gains nothing."""
        if self.calibration == "none" or self.source.architecture.is_assistant:  # That cannot run on its own.
            return "none"
        return "quick" if self.recipe == "w8" else self.calibration

    def _fastest_backend(self, missing: list[str]) -> Backend:
        return place(replace(self.options, backend="auto", dtype="bf16"), missing).backend

    def _draft_loader(self, recipe: str) -> Loader:
        """A loader for the draft: the model rounded without calibration, which samples what is calibrated on."""
        architecture = self.source.architecture
        draft = RoughRounding(self.source.checkpoint, architecture, recipe, self._fastest_backend([]), self.mean_bits)
        backend = self._fastest_backend(missing_kernels(architecture, draft.activations))
        return Loader(draft, backend, draft.activations)

    def _calibration(self, nearest: NearestRounding) -> Calibration:
        return Calibration(self.source.architecture, nearest, METHODS[self._amount], self.mean_bits)

    def _sequences(self) -> list[list[int]]:
        """The token ids to calibrate on: those of the given text, or else of text that the model writes."""
        architecture = self.source.architecture.without_draft_head()
        prompter = Prompter(self.source)
        longest = min(architecture.context, architecture.rope_switch or architecture.context)
        budget = BUDGETS[self._amount].within(longest)
        if self.text is not None:
            return split_text(self.text, prompter, budget)
        # A small model that is rounded to 4 bits without calibration writes rambling text, so its draft has 8. A large
        # one bears 4 bits, and may not fit in memory with more.
        is_small = count_weights(architecture.linears()) <= _LARGEST_8_BIT_DRAFT
        return text_of_rough_copy(architecture, self._draft_loader("w8" if is_small else "w4a8"), prompter, budget)
