"""How much of a device a tower takes, estimated from its config without building it."""

import torch

from orbitquant.kernels.backend import Backend
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.vision.image import MAX_MEGAPIXELS
from orbitquant.runtime.vision.processor import FAMILIES

KEPT_RESULT_BYTES = 256 << 20  # On the host, for the embeddings of the latest images.
# For a config that leaves them to Transformers' defaults, the sizes of the largest published tower.
_USUAL_SIZES = {"hidden_size": 1152, "intermediate_size": 4304}
# What a patch takes at once within attention, for each hidden channel. Most of it is RoPE's float32 temporaries.
_ATTENTION_BYTES = 48
# The rows that a patch has at once within an MLP: the residuals, and the gate, the other half and their product.
_HIDDEN_ROWS = 4
_INNER_ROWS = 3
_STORED_BITS = 16
_DECODING_BYTES = 14 * MAX_MEGAPIXELS * 1_000_000  # On the host, while the largest image is decoded and scaled.
_VISITING_BYTES = 192 << 20  # The most weights on a GPU at once: the projector, the embeddings and one block.


def tower_working_bytes(folder: ModelFolder, backend: Backend, *, quantized: bool) -> int:
    """The peak of a model's tower for the largest image, with all that lies on the device. 0 if it cannot see."""
    if folder.blindness is not None:
        return 0
    if backend.device.type == "cuda":
        return min(folder.tower_bytes, _VISITING_BYTES) + _rows_bytes(folder, torch.bfloat16)
    weight_bits = 8 if quantized else _STORED_BITS
    if backend.name == "torch":
        weight_bits = 32
    weights = folder.tower_bytes * weight_bits // _STORED_BITS
    return weights + KEPT_RESULT_BYTES + max(_DECODING_BYTES, _rows_bytes(folder, torch.float32))


def _rows_bytes(folder: ModelFolder, dtype: torch.dtype) -> int:
    """What the patches of the largest pass take within a block."""
    given = folder.settings.get("vision_config") or {}
    sizes = {key: given[key] if isinstance(given.get(key), int) else usual for key, usual in _USUAL_SIZES.items()}
    mlp_bytes = dtype.itemsize * (_HIDDEN_ROWS * sizes["hidden_size"] + _INNER_ROWS * sizes["intermediate_size"])
    patch_bytes = max(_ATTENTION_BYTES * sizes["hidden_size"], mlp_bytes)
    return int(patch_bytes * FAMILIES[folder.settings["model_type"]].most_patches)
