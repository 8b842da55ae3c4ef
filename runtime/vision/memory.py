"""How much of a device a tower takes, estimated from its config without building it."""

import torch

from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.vision.processor import FAMILIES

KEPT_RESULT_BYTES = 256 << 20  # On the host, for the embeddings of the latest images.
# For a config that leaves them to Transformers' defaults, the sizes of the largest published tower.
_USUAL_SIZES = {"hidden_size": 1152, "intermediate_size": 4304}
# What a patch takes at once within attention, for each hidden channel. Most of it is RoPE's float32 temporaries.
_ATTENTION_BYTES = 48
# The rows that a patch has at once within an MLP: the residuals, and the gate, the other half and their product.
_HIDDEN_ROWS = 4
_INNER_ROWS = 3
_VISITING_BYTES = 192 << 20  # The most weights on a GPU at once: the projector, the embeddings and one block.


def tower_working_bytes(folder: ModelFolder, device: torch.device, *, quantized: bool) -> int:
    """The peak of a model's tower for the largest image, with the weights that lie on the device. 0 if it cannot see."""
    if folder.blindness is not None:
        return 0
    given = folder.settings.get("vision_config") or {}
    sizes = {key: given[key] if isinstance(given.get(key), int) else usual for key, usual in _USUAL_SIZES.items()}
    if device.type == "cuda":
        dtype = torch.bfloat16
        weights = min(folder.tower_bytes, _VISITING_BYTES)
    else:
        dtype = torch.float32
        weights = folder.tower_bytes // 2 if quantized else folder.tower_bytes  # They are stored in 16 bits.
    mlp_bytes = dtype.itemsize * (_HIDDEN_ROWS * sizes["hidden_size"] + _INNER_ROWS * sizes["intermediate_size"])
    patch_bytes = max(_ATTENTION_BYTES * sizes["hidden_size"], mlp_bytes)
    return int(weights + patch_bytes * FAMILIES[folder.settings["model_type"]].most_patches)
