"""Puts our CPU kernels in the place of a tower's linear layers."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from orbitquant.kernels.backend import Backend
from orbitquant.kernels.matmul import Activation, Matmul
from orbitquant.kernels.op import round_up
from orbitquant.kernels.rms_quant import Activations, Mixing, Norm, RmsQuant
from orbitquant.method.rotation import Rotation
from orbitquant.method.rounding import round_to_int8
from orbitquant.method.weights import Basis, Weight
from orbitquant.runtime.network.projection import padded_bias

# Inputs are filled up to whole blocks of this size, over which the rotation spreads an outlier. Without that, the 4304
# channels of SigLIP's MLP would have blocks of 16.
_LEAST_ROTATION_BLOCK = 128
# In Transformers' MLPs: the name of a linear layer, and that of the activation which takes its results and no others.
_ACTIVATED = {"fc1": "activation_fn", "linear_fc1": "act_fn", "gate_proj": "act_fn"}
_ACTIVATIONS = {"GELUTanh": Activation.GELU_TANH, "GELUActivation": Activation.GELU, "SiLUActivation": Activation.SILU}


class Product(nn.Module):
    """A linear layer of float32 rows, whose results depend neither on the threads nor on the CPU."""

    def __init__(self, matrix: Tensor, bias: Tensor | None, backend: Backend, *, in_8_bits: bool) -> None:
        """With `in_8_bits`, its weights and inputs are rotated and rounded to INT8. Otherwise the weights are BF16."""
        super().__init__()
        if in_8_bits:
            matrix = pad(matrix, (0, round_up(matrix.shape[1], _LEAST_ROTATION_BLOCK) - matrix.shape[1]))
            rotation = Rotation.draw(matrix.shape[1])
            weight = round_to_int8(matrix, Basis(rotation))
        else:
            rotation = Rotation.identity(matrix.shape[1])
            weight = Weight.dense(matrix)
        self.activation = Activation.NONE
        self.weight = torch.empty(0)  # Some modules convert their input to the type of this.
        self._backend = backend
        self._matrix = backend.matrix(weight)
        self._bias = None if bias is None else padded_bias(bias.float())
        self._mixing = Mixing.of(rotation, torch.ones(weight.columns), None, backend.device)
        self._input_type = torch.int8 if in_8_bits else torch.float32

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        columns = self._matrix.columns
        if rows.shape[1] < columns:
            rows = pad(rows, (0, columns - rows.shape[1]))
        prepared = Activations.empty(len(rows), columns, self._input_type, rows.device)
        out = rows.new_empty(len(rows), self._matrix.rows)
        prepare = RmsQuant(rows, Norm.NONE, 0.0, self._mixing, prepared)
        multiply = Matmul(prepared, self._matrix, out, self._bias, activation=self.activation)
        self._backend.record([prepare, multiply])()
        return out.view(*x.shape[:-1], -1)


def fuse_activations(modules: nn.Module) -> None:
    """Lets products apply the activations that follow them, which spares a pass over their results on one thread."""
    for mlp, product, activation_name in list(_activated_products(modules)):
        activation = _ACTIVATIONS.get(type(getattr(mlp, activation_name, None)).__name__)
        if activation:
            product.activation = activation
            setattr(mlp, activation_name, nn.Identity())


def _activated_products(modules: nn.Module) -> Iterator[tuple[nn.Module, Product, str]]:
    for mlp in modules.modules():
        for name, child in mlp.named_children():
            if isinstance(child, Product) and name in _ACTIVATED:
                yield mlp, child, _ACTIVATED[name]
