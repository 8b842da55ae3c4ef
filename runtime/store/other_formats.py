"""Judges a model that another program has quantized, before any weights are downloaded.

The only sources among them are FP8, and gpt-oss's MXFP4.
"""

from typing import Any

from orbitquant.errors import InputError
from orbitquant.formats.fp8 import Block, scale_blocks, weight_schemes
from orbitquant.runtime.store.originals import SECOND_ROUNDING, Original, advice, gguf_refusal, original_of_gguf
from orbitquant.runtime.store.repository import Repository

# These round to a few bits, also where their config does not state how many.
_NARROW_METHODS = ("awq", "gptq", "bitsandbytes", "hqq", "aqlm")


def quantization_config(settings: dict[str, Any]) -> dict[str, Any]:
    """A config's quantization settings, which may also be its text model's. They are empty if there are none."""
    text = settings.get("text_config")
    found = settings.get("quantization_config")
    if not found and isinstance(text, dict):
        found = text.get("quantization_config")
    if not found:
        return {}
    return found if isinstance(found, dict) else {"quant_method": found}


def check_not_gguf(base: Repository) -> None:
    """Refuses a repository whose only model is in GGUF files."""
    ggufs = [name for name in base.files if name.lower().endswith(".gguf")]
    has_other_model = "config.json" in base.files and any(name.endswith(".safetensors") for name in base.files)
    if not ggufs or has_other_model:
        return
    if base.commit:
        raise gguf_refusal(base.name, base.original())
    raise gguf_refusal(base.name, original_of_gguf(base.fetch([]) / ggufs[0]))


def fp8_blocks_or_refusal(base: Repository, settings: dict[str, Any]) -> set[Block]:
    """The blocks that share a scale in a model's FP8 matrices, and none for gpt-oss's MXFP4. All else is refused."""
    quantization = quantization_config(settings)
    blocks = scale_blocks(quantization)
    if blocks:
        return blocks

    method = quantization.get("quant_method")
    if method == "mxfp4" and settings.get("model_type") == "gpt_oss":  # Its description says where the codes lie.
        return set()
    cause = f"{base.name} is quantized with {method!r}" if method else f"{base.name} is quantized by another program"
    original = base.original()
    if original is None and settings.get("_name_or_path") != base.name:
        original = Original.of(settings.get("_name_or_path"), "Its config names")
    if _is_narrow(quantization):
        raise InputError(f"{cause}, which is not read, since {SECOND_ROUNDING}. {advice(original)}")
    if method == "compressed-tensors":
        raise InputError(f"{cause}, of which only plain FP8 is read, not rotated or sparse. {advice(original)}")
    raise InputError(f"{cause}, which is not read. {advice(original) if original else 'Use the unquantized model.'}")


def _is_narrow(quantization: dict[str, Any]) -> bool:
    """Whether the weights are known to be rounded about as coarsely as ours."""
    widths = [quantization.get("bits"), *(scheme.get("num_bits") for scheme in weight_schemes(quantization))]
    has_few_bits = any(isinstance(bits, int | float) and bits < 8 for bits in widths)
    has_few_bits |= quantization.get("expert_dtype") == "fp4"
    return has_few_bits or quantization.get("quant_method") in _NARROW_METHODS
