"""Checkpoints written by PyPI's `orbitquant`, which store neither rotations nor codebooks nor bit widths."""

from typing import Any

from orbitquant.checkpoint import ActivationFormat, Checkpoint, Linear
from orbitquant.errors import InputError
from orbitquant.packing import pack, unpack
from orbitquant.rotation import Rotation
from orbitquant.tensor_files import TensorFiles
from orbitquant.weights import Basis, Weight

BIT_WIDTHS = (2, 3, 4, 6, 8)

_CHOICES: dict[str, tuple[object, ...]] = {
    "quant_method": ("orbitquant",),
    "rotation": ("rpbh",),
    "codebook": ("lloyd_max",),
    "weight_bits": BIT_WIDTHS,
    "activation_bits": BIT_WIDTHS,
    "codebook_version": (1, 2),
    "artifact_format_version": (1,),
    "fused_layout": (None,),
}
# These chose kernels, or modules and their widths, which the tensors themselves show.
_INERT_KEYS = {
    *("target_policy", "modules_to_convert", "modules_to_not_convert", "modules_dtype_dict", "modules_to_use_adaln"),
    *("lowbit_boundary_protection", "lowbit_interior_protection", "lowbit_protected_bits", "lowbit_protected_blocks"),
    *("codebook_dtype", "row_norm_dtype", "activation_norm_dtype", "weight_pack_dtype"),
    *("activation_kernel_backend", "weight_row_tile_size", "w4a4_int8_weight_cache"),
}
_INERT_PREFIXES = ("packed_matmul_", "adaln_")


def _is_supported(key: str, value: object) -> bool:
    match key:
        case "rotation_seed":
            return type(value) is int and 0 <= value < 2**63
        case "block_size":
            return value == "paper" or type(value) is int
        case "activation_eps":
            return isinstance(value, int | float) and 0 < value < 1
        case "runtime_mode":
            return value != "debug_no_quant"
    if key in _CHOICES:
        return value in _CHOICES[key]
    if key in _INERT_KEYS or key.startswith(_INERT_PREFIXES):
        return True
    raise InputError(
        f"quantization_config has the unknown key {key!r}, which may change the mathematics. "
        "Load the unquantized model instead."
    )


class UpstreamCheckpoint(Checkpoint):
    def __init__(self, files: TensorFiles, settings: dict[str, Any]) -> None:
        super().__init__(files)
        for key, value in settings.items():
            if not _is_supported(key, value):
                raise InputError(
                    f"quantization_config has {key} = {value!r}, which is not supported. "
                    "Load the unquantized model instead."
                )
        self._settings = settings
        self._bases: dict[int, Basis] = {}
        self.codebook_version = settings.get("codebook_version", 1)
        quantizer = "none" if settings.get("runtime_mode") == "debug_no_activation_quant" else "codebook"
        bits = settings.get("activation_bits", 4)
        self.activations = ActivationFormat(quantizer, bits, settings.get("activation_eps", 1e-10))
        self.recipe = f"w{settings.get('weight_bits', 4)}a{bits}"

    def is_quantized(self, linear: Linear) -> bool:
        return any(f"{linear.name}.{part}" in self.files for part in ("packed_weight_indices", "weight_int8"))

    def require(self, linear: Linear) -> list[str]:
        files, name, rows = self.files, linear.name, linear.outputs
        if f"{name}.weight_int8" in files:
            levels = files.require(f"{name}.weight_int8", (rows, linear.inputs), ("I8",))
            return [levels, files.require(f"{name}.scales", (rows,))]
        if not self.is_quantized(linear):
            return super().require(linear)
        self._bits(linear)
        return [f"{name}.packed_weight_indices", files.require(f"{name}.row_norms", (rows,))]

    def weight(self, linear: Linear) -> Weight:
        files, name, rows, width = self.files, linear.name, linear.outputs, linear.inputs
        if f"{name}.weight_int8" in files:
            return Weight(files[f"{name}.weight_int8"], width, files[f"{name}.scales"])
        if not self.is_quantized(linear):
            return super().weight(linear)
        bits, stream = self._bits(linear), files[f"{name}.packed_weight_indices"]
        if bits == 4 and width % 2 == 0:
            data = stream.view(rows, -1)
        else:
            codes = unpack(stream, bits, rows * width).view(rows, width)
            data = pack(codes, 4) if bits <= 4 else codes
        return Weight(data, width, files[f"{name}.row_norms"], self.codebook(width, bits), self._basis(width))

    def _bits(self, linear: Linear) -> int:
        name = f"{linear.name}.packed_weight_indices"
        for bits in BIT_WIDTHS:
            if self.files.header(name) == ("U8", (-(-linear.outputs * linear.inputs * bits // 8),)):
                return bits
        raise InputError(
            f"the tensor {name} does not hold {linear.outputs} x {linear.inputs} codes of 2, 3, 4, 6 or 8 bits. "
            "Use the checkpoint with its own config."
        )

    def _basis(self, width: int) -> Basis:
        if width not in self._bases:
            block, seed = self._settings.get("block_size", "paper"), self._settings.get("rotation_seed", 0)
            self._bases[width] = Basis(Rotation.draw(width, seed, None if block == "paper" else block))
        return self._bases[width]
