"""Peak memory of the first use of a random expert model, against 1.3 times the result plus one layer in float32."""

import argparse
import importlib
import math
import os
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor

import orbitquant
from benchmarks import harness, models
from benchmarks.folders import BOS, EOS, byte_tokenizer
from orbitquant.files import write_json
from orbitquant.formats.checkpoint import Linear
from orbitquant.formats.tensor_files import INDEX
from orbitquant.runtime.families import describe
from orbitquant.runtime.store.catalog import size_bytes
from orbitquant.runtime.store.sizes import count_weights, largest_layer_weights, stored_bytes
from orbitquant.runtime.support.options import DEFAULT_BITS

RESULT_FACTOR = 1.3
_BLOCK = 128
_POOL_SIZE = (1 << 22) + 15  # Prime, so that no two rows of a matrix are the same.
_FP8_SPREAD = 64
_PROMPT_TOKENS = 256  # Enough to choose nearly every expert, whose mapped weights count only once they are read.
_SAMPLING_INTERVAL_S = 0.05
# By a function that is running during each, the innermost first.
_STAGES = {"_sequences": "sampling text", "choose_widths": "measuring", "write_files": "quantizing and writing"}


def settings_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The config of a Qwen3 with experts. Its other sizes are in the proportions of Qwen3-30B-A3B's."""
    width = arguments.width
    return dict(
        model_type="qwen3_moe",
        num_hidden_layers=arguments.layers,
        hidden_size=width,
        moe_intermediate_size=width * 3 // 8,
        num_experts=arguments.experts,
        num_experts_per_tok=arguments.chosen,
        num_attention_heads=width // 64,
        num_key_value_heads=max(1, width // 512),
        head_dim=128,
        vocab_size=arguments.vocabulary,
        max_position_embeddings=4096,
        tie_word_embeddings=False,
        bos_token_id=BOS,
        eos_token_id=EOS,
        quantization_config={"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]},
    )


class _RandomWeights:
    """Cuts tensors from one pool of random numbers, since drawing billions would take long."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._floats = torch.randn(_POOL_SIZE, generator=self._generator)
        self._fp8_bytes = (self._floats * _FP8_SPREAD).to(torch.float8_e4m3fn).view(torch.uint8)

    def in_bf16(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        spread = 1 if "embed_tokens" in name else shape[1] ** -0.5
        return self._cut((self._floats * spread).bfloat16(), shape)

    def in_fp8(self, linear: Linear) -> dict[str, Tensor]:
        shape = (linear.outputs, linear.inputs)
        blocks = [math.ceil(size / _BLOCK) for size in shape]
        # The layers add little to the residual, so that tokens stay unlike and choose all the experts.
        scale = 0.3 * linear.inputs**-0.5 / _FP8_SPREAD
        return {
            f"{linear.name}.weight": self._cut(self._fp8_bytes, shape).view(torch.float8_e4m3fn),
            f"{linear.name}.weight_scale_inv": torch.full(blocks, scale),
        }

    def _cut(self, pool: Tensor, shape: tuple[int, ...]) -> Tensor:
        count = math.prod(shape)
        start = int(torch.randint(_POOL_SIZE, (), generator=self._generator))
        pieces = [pool[start : start + count]]
        for begin in range(len(pieces[0]), count, _POOL_SIZE):
            pieces.append(pool[: count - begin])
        return torch.cat(pieces).view(shape)


def write_source(folder: Path, settings: dict[str, Any]) -> None:
    """Writes the model as publishers do: the layers in FP8, and the tables and routers in BF16."""
    architecture = describe(settings)
    weights = _RandomWeights()
    folder.mkdir()
    write_json(folder / "config.json", settings)
    byte_tokenizer(architecture.vocabulary).save_pretrained(folder)
    files: dict[str, str] = {}

    def save(tensors: dict[str, Tensor]) -> None:
        name = f"model-{len(files):06d}.safetensors"
        save_file(tensors, folder / name)
        files.update(dict.fromkeys(tensors, name))

    tables = {f"{table.name}.weight": (table.outputs, table.inputs) for table in architecture.tables}
    save({name: weights.in_bf16(name, shape) for name, shape in sorted((architecture.shapes() | tables).items())})
    for layer in architecture.layers:
        linears = [linear for projection in layer.projections for linear in projection.linears]
        save({name: tensor for linear in linears for name, tensor in weights.in_fp8(linear).items()})
    write_json(folder / INDEX, {"weight_map": files})


def _current_stage() -> str:
    """The stage that the main thread's stack shows. No frame is kept, since that would keep its tensors alive."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    functions = {each.f_code.co_name for each, _ in traceback.walk_stack(frame)}
    return next((stage for function, stage in _STAGES.items() if function in functions), "loading and running")


class _StagePeaks:
    """Samples the resident memory, and keeps the peak of each stage."""

    def __init__(self) -> None:
        self.peaks: dict[str, int] = {}
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        while not self._done.wait(_SAMPLING_INTERVAL_S):
            stage = _current_stage()
            self.peaks[stage] = max(self.peaks.get(stage, 0), harness.resident_bytes())


def measure(work: Path, settings: dict[str, Any], device: str, threads: int) -> harness.Row:
    """Loads the source for the first time and generates. Run it in a fresh process."""
    os.environ["ORBITQUANT_CACHE"] = str(work / "cache")
    importlib.import_module("orbitquant.runtime.load")
    importlib.import_module("transformers.models.auto.tokenization_auto")
    architecture = describe(settings)
    libraries = harness.resident_bytes()
    began = time.perf_counter()
    with _StagePeaks() as stages:
        model = orbitquant.load(work / "source", device=device, threads=threads)
        model.generate(models.prompt(_PROMPT_TOKENS), max_new_tokens=4, seed=0, ignore_eos=True)

    peaks = {"the host": harness.resident_bytes("VmHWM")}
    if model.network.backend.device.type == "cuda":
        peaks["the GPU"] = torch.cuda.max_memory_reserved(model.network.backend.device)
    result = size_bytes([model.placed.folder.path])
    layer = 4 * largest_layer_weights(architecture)
    bound = RESULT_FACTOR * result + layer
    return {
        "weights, billions": count_weights(architecture.linears()) / 1e9,
        "source, GB": size_bytes([work / "source"]) / 1e9,
        "announced result, GB": stored_bytes(architecture, "w4a8", DEFAULT_BITS) / 1e9,
        "result, GB": result / 1e9,
        "a layer in float32, GB": layer / 1e9,
        "bound, GB": bound / 1e9,
        **{f"peak on {place}, GB": peak / 1e9 for place, peak in peaks.items()},
        "of which imported libraries, GB": libraries / 1e9,
        **{f"host while {stage}, GB": peak / 1e9 for stage, peak in stages.peaks.items()},
        "within the bound": max(peaks.values()) <= bound,
        "seconds": time.perf_counter() - began,
    }


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--layers", type=int, default=12)
    flags.add_argument("--width", type=int, default=2048, help="a multiple of 128")
    flags.add_argument("--experts", type=int, default=128, help="in each layer")
    flags.add_argument("--chosen", type=int, default=8, help="experts for each token")
    flags.add_argument("--vocabulary", type=int, default=151936)
    flags.add_argument("--folder", type=Path, help="a folder on a disk, not in memory, for the source and the result")
    arguments = flags.parse_args(argv)
    report = harness.Report(arguments, harness.native_backend(arguments))
    settings = settings_of(arguments)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        work = Path(name)
        write_source(work / "source", settings)
        figures = harness.in_fresh_process(measure, work, settings, arguments.device, arguments.threads)
    report.table("First use", [{"what": what, "value": value} for what, value in figures.items()])
    report.finish()


if __name__ == "__main__":
    main()
