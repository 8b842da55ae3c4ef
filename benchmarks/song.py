"""A YuE2 of full size with random weights: quantized, loaded and made to sing, with time per stage and peak memory."""

import argparse
import base64
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks import harness
from orbitquant.files import read_json, write_json
from orbitquant.runtime.cli.quantize import quantize
from orbitquant.runtime.families import describe
from orbitquant.runtime.loading import load_model
from orbitquant.runtime.options import LoadOptions
from orbitquant.runtime.placement import choose_device
from orbitquant.runtime.song.protocol import FRAMES_PER_SECOND, TEXT
from orbitquant.runtime.song.vae import VaeShape, tensor_shapes

YUE2_3B = dict(
    model_type="yue2",
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=184704,
    max_position_embeddings=24576,
    rms_norm_eps=1e-6,
    rope_theta=1000000,
    latent_dim=64,
    max_latent_frames=24576,
    timestep_shift=1.0,
)
_POOL_SIZE = (1 << 22) + 15  # Prime, so that no two rows of a matrix are the same.
_SCORE_TOKENS_PER_FRAME = 4096 / 9000  # The ratio of the two stages' limits.


def write_random_model(parent: Path, *, vae_channels: int = 64, **changes: Any) -> Path:
    """A model with the real tensor names and a vocabulary of single bytes. Its VAE lies beside it."""
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(_POOL_SIZE, generator=generator)

    def random(shape: tuple[int, ...], mean: float, spread: float, dtype: torch.dtype) -> Tensor:
        """Drawing every one of 3.6 billion numbers would take longer than quantizing them."""
        count, start = torch.Size(shape).numel(), int(torch.randint(_POOL_SIZE, (), generator=generator))
        values = (pool.roll(start)[:count] * spread + mean).to(dtype)
        return values.repeat(-(-count // _POOL_SIZE))[:count].view(shape)

    def model_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        spread = shape[1] ** -0.5 if len(shape) == 2 else 0.1
        return random(shape, name.endswith("norm.weight"), spread, torch.bfloat16)

    def vae_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        return random(shape, 0.5 * name.endswith("weight_g"), 0.1, torch.float32)

    architecture = describe(settings := YUE2_3B | changes)
    shapes = architecture.shapes() | {f"{m.name}.weight": (m.outputs, m.inputs) for m in architecture.linears()}
    vae = VaeShape(64, tuple(vae_channels * multiple for multiple in (32, 16, 8, 4, 2, 1, 1)))
    vae_settings = {"model_type": "yue2_vae", "decoder_config": {"channels": vae_channels}}
    for name, config, sizes, make in (
        ("YuE2-3B", settings, shapes, model_tensor),
        ("YuE2-Vae", vae_settings, tensor_shapes(vae), vae_tensor),
    ):
        (parent / name).mkdir()
        write_json(parent / name / "config.json", config)
        save_file({key: make(key, shape) for key, shape in sizes.items()}, parent / name / "model.safetensors")

    tokens = (bytes([rank]) if rank < 256 else b"<%d>" % rank for rank in TEXT)
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (parent / "YuE2-3B/qwen.tiktoken").write_bytes(b"".join(lines))
    return parent / "YuE2-3B"


def write_source(folder: Path, layers: int) -> Path:
    return write_random_model(folder, num_hidden_layers=layers)


def measure_quantizing(source: Path, target: Path, arguments: argparse.Namespace) -> harness.Row:
    began = time.perf_counter()
    quantize(str(source), target, calibration=arguments.calibration, device=arguments.device, threads=arguments.threads)
    return {
        "calibration": arguments.calibration,
        "seconds": time.perf_counter() - began,
        "source, bytes": (source / "model.safetensors").stat().st_size,
        "quantized folder with the VAE, GB": sum(path.stat().st_size for path in target.iterdir()) / 1e9,
        **_peaks(choose_device(arguments.device)),
    }


def measure_song(model: str, profile: str, arguments: argparse.Namespace) -> harness.Row:
    options = LoadOptions(
        profile, kv=arguments.kv, device=arguments.device, backend="native", threads=arguments.threads
    )
    frames = round(arguments.seconds * FRAMES_PER_SECOND)
    lengths = {"abc_sampling": round(frames * _SCORE_TOKENS_PER_FRAME), "semantic_sampling": frames}
    keys = read_json(arguments.request) | {key: {"min_tokens": n, "max_tokens": n} for key, n in lengths.items()}
    loaded = load_model(model, options)
    song = loaded.generate_song(**keys | {"cfg_scale": arguments.cfg_scale}, ode_steps=arguments.ode_steps)
    timing = song.timing
    return {
        "profile": profile,
        "audio, s": len(song.audio) / song.sample_rate,
        "prefix tokens": len(song.prefix),
        "load, s": timing["load"],
        **_token_stage("score", timing["abc"]),
        **_token_stage("codes", timing["semantic"]),
        "latents, s": timing["nar_seconds"],
        "VAE, s": timing["vae_seconds"],
        "whole song, s": timing["e2e_seconds"],
        **_peaks(choose_device(arguments.device)),
        "fallbacks": "; ".join(song.runtime["fallbacks"]) or None,
    }


def _token_stage(name: str, timing: dict[str, float]) -> harness.Row:
    steps, stepping = timing["output_tokens"] - 1, timing["seconds"] - timing["prefill_seconds"]
    return {f"{name}, s": timing["seconds"], f"{name} after prefill, steps/s": steps / stepping if steps > 0 else None}


def _peaks(device: torch.device) -> harness.Row:
    on_gpu = (
        {"peak reserved on the GPU, GB": torch.cuda.max_memory_reserved(device) / 1e9} if device.type == "cuda" else {}
    )
    return {"peak of the process, GB": harness.resident_bytes("VmHWM") / 1e9} | on_gpu


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.set_defaults(runs=1)
    flags.add_argument("--model", help="a folder or hub id to time, instead of random weights")
    flags.add_argument("--layers", type=int, default=28, help="of the random model")
    flags.add_argument("--calibration", default="quick", help="of the random model")
    flags.add_argument("--seconds", type=float, help="of audio; 180 on a GPU and 4 on a CPU")
    flags.add_argument("--request", type=Path, default=Path(__file__).parents[1] / "examples/song.json")
    flags.add_argument("--cfg-scale", type=float, default=1.5, help="1 runs one row instead of two")
    flags.add_argument("--ode-steps", type=int, default=8)
    flags.add_argument("--kv", default="int8")
    flags.add_argument("--profiles", nargs="+", default=["fast", "memory"])
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    arguments.seconds = arguments.seconds or (180 if backend.device.type == "cuda" else 4)
    report = harness.Report(arguments, backend)
    with tempfile.TemporaryDirectory() as scratch:  # Takes 10 GB.
        model = arguments.model or Path(scratch) / "quantized"
        if not arguments.model:
            source = harness.in_fresh_process(write_source, Path(scratch), arguments.layers)
            report.table("Quantizing", [harness.in_fresh_process(measure_quantizing, source, model, arguments)])
        profiles = arguments.profiles * arguments.runs
        report.table(
            "Song", [harness.in_fresh_process(measure_song, str(model), profile, arguments) for profile in profiles]
        )
    report.finish()


if __name__ == "__main__":
    main()
