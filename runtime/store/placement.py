"""Chooses the device and the back end. If any op lacks a kernel, the whole step runs on torch, and says so."""

from dataclasses import dataclass, replace

import torch

from orbitquant.errors import InputError
from orbitquant.formats.checkpoint import ActivationFormat
from orbitquant.kernels.backend import Backend, TorchBackend
from orbitquant.kernels.cache import MAX_HEAD_SIZE
from orbitquant.kernels.cpu import CpuBackend
from orbitquant.kernels.extensions import Unavailable
from orbitquant.kernels.recurrent import MAX_KEY_SIZE
from orbitquant.kernels.self_test import checked_backend
from orbitquant.runtime.engine.budget import free_bytes
from orbitquant.runtime.engine.footprint import weight_bytes
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.layer_specs import AttentionSpec, ConvolutionSpec, RecurrenceSpec
from orbitquant.runtime.support.options import LoadOptions


@dataclass(frozen=True)
class Placement:
    """The back end that was chosen."""

    backend: Backend
    fallbacks: tuple[str, ...] = ()  # Why the back end is torch, if torch was not asked for.


def choose_device(name: str) -> torch.device:
    """The device that `auto`, `cpu`, `cuda` or `cuda:N` stands for."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    _, _, number = name.partition(":")
    index = int(number or 0)
    count = torch.cuda.device_count()
    if index >= count:
        raise InputError(f"device is {name}, but torch sees {count} CUDA device(s). Use --device cpu or auto.")
    return torch.device("cuda", index)


def missing_kernels(architecture: Architecture, activations: ActivationFormat | None) -> list[str]:
    """The reasons, if any, why the native kernels cannot run a model. `activations` is None if it is unquantized."""
    mixers = [layer.mixer for layer in architecture.stored_layers]
    sizes = {mixer.head_size for mixer in mixers if isinstance(mixer, AttentionSpec)}
    states = {(mixer.key_size, mixer.value_size) for mixer in mixers if isinstance(mixer, RecurrenceSpec)}
    causes = [
        f"attention has no kernel for head size {size} (a multiple of 16, up to {MAX_HEAD_SIZE})"
        for size in sorted(sizes)
        if size % 16 or size > MAX_HEAD_SIZE
    ]
    causes += [
        f"recurrence has no kernel for keys of {keys} and values of {values} (multiples of 16, keys to {MAX_KEY_SIZE})"
        for keys, values in sorted(states)
        if keys % 16 or values % 16 or keys > MAX_KEY_SIZE
    ]
    has_streams = any(layer.streams for layer in architecture.layers)
    if architecture.width % 16 and (has_streams or any(isinstance(mixer, ConvolutionSpec) for mixer in mixers)):
        causes.append(f"streams and convolutions have no kernel for a width of {architecture.width} (a multiple of 16)")
    if activations and activations.quantizer == "none":
        causes.append("no kernel multiplies quantized weights by unquantized activations")
    return causes


def place(options: LoadOptions, missing: list[str]) -> Placement:
    """Chooses the back end. `missing` has the reasons, if any, why the native kernels cannot run the model."""
    if isinstance(options.backend, Backend):
        return Placement(options.backend)
    device = choose_device(str(options.device))
    fallback = TorchBackend(device, torch.float32 if options.dtype == "fp32" else torch.bfloat16)
    if options.backend == "torch":
        return Placement(fallback)
    causes = list(missing)
    if options.dtype == "fp32":
        causes.append("no kernel computes in fp32")
    if not causes:
        try:
            return Placement(_native_backend(device, options.threads))
        except Unavailable as error:
            causes = [str(error)]
    if options.backend == "native":
        raise InputError(f"the native kernels cannot run this: {'; '.join(causes)}. Use --backend auto or torch.")
    return Placement(fallback, tuple(causes))


def check_expanded_size(architecture: Architecture, placement: Placement, options: LoadOptions) -> None:
    """Refuses a quantized model that cannot fit once the torch back end has expanded its weights."""
    backend = placement.backend
    if backend.name != "torch":
        return
    if options.profile == "memory":  # A song model then holds one set of layers at a time.
        architecture = replace(architecture, extra_layers=())
    bits = 8 * backend.dtype.itemsize
    needed = weight_bytes(architecture, bits, bits)
    free = free_bytes(backend.device)
    if needed <= free:
        return
    sizes = f"{needed / 1e9:.3g} GB, and {backend.device} has {free / 1e9:.3g} GB free"
    cause = f"the torch back end expands the weights to {sizes}"
    if not placement.fallbacks:
        raise InputError(f"{cause}. Use --backend auto, or a smaller model.")
    raise InputError(
        f"the native kernels cannot run this ({'; '.join(placement.fallbacks)}), but {cause}. "
        "Mend that cause, or use another --device or a smaller model."
    )


def cache_type(options: LoadOptions, backend: Backend, *, quantized: bool) -> str:
    """The option `kv`, with its default filled in: int8 for quantized weights on native kernels, and otherwise bf16."""
    kv = options.kv or ("int8" if quantized and backend.name != "torch" else "bf16")
    if options.attention == "subwarp" and kv != "int8":
        raise InputError(
            "subwarp attention reads only an INT8 cache, which is not the default for unquantized weights or on the "
            "torch back end. Add --kv int8, or use ordered attention."
        )
    return kv


def _native_backend(device: torch.device, threads: int | None) -> Backend:
    return CpuBackend(threads) if device.type == "cpu" else checked_backend(device)
