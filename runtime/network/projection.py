"""Loads a ProjectionSpec onto a back end, as ops that prepare the input once and then multiply."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitquant.formats.checkpoint import ActivationFormat, Checkpoint, Linear, Stack
from orbitquant.formats.layouts import TILE_ROWS
from orbitquant.kernels.backend import Backend
from orbitquant.kernels.matmul import Activation, Combine, Matmul
from orbitquant.kernels.matrix import Matrix
from orbitquant.kernels.op import Op
from orbitquant.kernels.rms_quant import ActivationCodebook, Activations, Mixing, Norm, Normalize, RmsQuant
from orbitquant.method.rotation import Rotation
from orbitquant.method.weights import GROUP_COLUMNS, Weight
from orbitquant.method.weights import stack as concatenate
from orbitquant.runtime.families.layer_specs import NormSpec, ProjectionSpec
from orbitquant.runtime.network.stacks import projection_stacks
from orbitquant.runtime.network.workspace import Workspace


@dataclass(frozen=True)
class Loader:
    """Where weights come from, where they go, and how their inputs are prepared."""

    checkpoint: Checkpoint
    backend: Backend
    activations: ActivationFormat
    fuse_rms_quant: bool = True

    @property
    def batch_invariant(self) -> bool:
        """Whether a prompt's products must have a step's bits. That would make a wholly unquantized model too slow."""
        return self.checkpoint.recipe != "none"

    def matrix(self, stack: Stack, outlines: Sequence[Weight]) -> Matrix:
        """Puts a stack on the back end. `outlines` are its modules' from the checkpoint, with any scales changed."""
        tiles = self.checkpoint.tiles(stack)
        if tiles is None:
            outlines = list(map(self._with_codes, stack.linears, outlines))
        weight = concatenate(list(outlines))
        if stack.row_order is not None:
            weight = weight.select(stack.row_order)
        if tiles is None:
            return self.backend.matrix(weight)
        return self.backend.matrix_of_tiles(tiles, weight, in_place=self.checkpoint.runs_in_place)

    def _with_codes(self, linear: Linear, weight: Weight) -> Weight:
        """The weight with its data read from the checkpoint, if it is only an outline."""
        if weight.is_outline:
            return replace(weight, data=self.checkpoint.weight(linear).data)
        return weight

    def vector(self, name: str) -> Tensor:
        """Loads a small tensor, such as a norm's weights or a bias, as float32 on the back end's device."""
        return self.checkpoint.tensor(name).to(self.backend.device, torch.float32).contiguous()


class LoadedNorm:
    """A norm's float32 weight [width] on a back end, and a LayerNorm's bias."""

    def __init__(self, spec: NormSpec, loader: Loader) -> None:
        self.spec = spec
        weight = loader.vector(f"{spec.name}.{spec.weight_name}")
        self.weight = weight + 1 if spec.adds_one else weight
        self.bias = loader.vector(f"{spec.name}.bias") if spec.kind is Norm.LAYER else None

    def op(self, x: Tensor, out: Tensor, *, accumulate: bool = False, out_scale: float = 1.0) -> Normalize:
        """The op that normalizes x [rows, width] into `out`."""
        return Normalize(x, self.spec.kind, self.spec.eps, self.weight, self.bias, out, accumulate, out_scale)


def rotation_and_scales(weight: Weight) -> tuple[Rotation, Tensor]:
    """The rotation and the channel scales [K] of a weight's basis. Whichever it lacks is the identity."""
    basis = weight.basis
    if basis is None:
        return Rotation.identity(weight.columns), torch.ones(weight.columns)
    if basis.channel_scales is None:
        return basis.rotation, torch.ones(weight.columns)
    return basis.rotation, basis.channel_scales


def _input_mixing(weight: Weight, fused_norm: LoadedNorm | None, device: torch.device) -> Mixing:
    """The weight's basis as it applies to an input, with a fused norm's weight and bias folded in."""
    rotation, channel_scales = rotation_and_scales(weight)
    if fused_norm is None:
        return Mixing.of(rotation, 1 / channel_scales, None, device)
    shift = None if fused_norm.bias is None else fused_norm.bias.cpu() / channel_scales
    return Mixing.of(rotation, fused_norm.weight.cpu() / channel_scales, shift, device)


class InputQuantizer:
    """Normalizes an input, then converts it to the basis and number format that a weight expects."""

    def __init__(self, weight: Weight, norm: LoadedNorm | None, loader: Loader, *, permuted: bool = False) -> None:
        """`permuted` says that the input's channels arrive in the order of the weight's rotation."""
        device = loader.backend.device
        activations = loader.activations
        self._fused_norm = norm if loader.fuse_rms_quant else None
        self._separate_norm = None if loader.fuse_rms_quant else norm
        self._mixing = _input_mixing(weight, self._fused_norm, device)
        if permuted:
            self._mixing = self._mixing.for_permuted_input()

        self._codebook = None
        self._dtype = torch.int8
        self._has_group_scales = False
        if weight.is_dense or activations.quantizer == "none":
            self._dtype = torch.float32
        elif weight.is_mxfp4:
            self._has_group_scales = True
        elif weight.codebook and activations.quantizer == "codebook":
            codebook = loader.checkpoint.codebook(weight.columns, activations.bits)
            self._codebook = ActivationCodebook.of(codebook, activations.eps, device, exact=loader.backend.exact)
            self._dtype = self._codebook.levels.dtype

    def output(self, work: Workspace) -> Activations:
        """The buffer that `ops` fills."""
        rows = work.activations(self._mixing.width, self._dtype)
        if not self._has_group_scales:
            return rows
        return replace(rows, group_scales=work.floats("group scales", rows.values.shape[1] // GROUP_COLUMNS))

    def ops(self, x: Tensor, work: Workspace) -> Iterator[Op]:
        """Yields the ops that prepare x [rows, K] for a product."""
        if self._separate_norm:
            normalized = work.floats("normalized", x.shape[1])
            yield self._separate_norm.op(x, normalized)
            x = normalized
        if self._fused_norm:
            norm = self._fused_norm.spec
            yield RmsQuant(x, norm.kind, norm.eps, self._mixing, self.output(work), self._codebook)
        else:
            yield RmsQuant(x, Norm.NONE, 0.0, self._mixing, self.output(work), self._codebook)


class ProjectionLike(Protocol):
    """The interface that a layer needs from a projection. Calibration substitutes ones that it can observe."""

    def ops(self, x: Tensor, out: Tensor, work: Workspace, combine: Combine = ...) -> Iterator[Op]:
        """Yields the ops that project x [rows, inputs], and store, add or multiply that into out [rows, outputs]."""


@dataclass(frozen=True)
class _Product:
    """The constant arguments of one Matmul."""

    matrix: Matrix
    bias: Tensor | None
    columns: slice | None  # The columns of the output that it writes, or None for all.
    activation: Activation
    gated: bool = False
    combine: Combine | None = None  # None leaves it to the caller.


@dataclass(frozen=True)
class _SharedInput:
    """One preparation of a projection's input, and the products that read it."""

    quantizer: InputQuantizer
    products: list[_Product]


class Projection:
    """A projection's weights on a back end.

    Modules that are quantized alike are stacked into one matrix. If they differ, each gets a matmul of its own.
    """

    def __init__(
        self,
        spec: ProjectionSpec,
        loader: Loader,
        bias: Tensor | None = None,
        *,
        permuted_input: bool = False,
        output_order: Tensor | None = None,
    ) -> None:
        """Loads the weights. `bias`, if given, replaces the modules' own concatenated biases.

        With `permuted_input`, element j of its input must be channel `self.input_order[j]`. The projection that makes
        that input takes the same order as its `output_order`.
        """
        weights = [loader.checkpoint.outline(linear) for linear in spec.linears]
        if bias is None:
            bias = joined_bias(spec, loader)
        if bias is not None:
            bias = bias * spec.scale
        norm = LoadedNorm(spec.norm, loader) if spec.norm else None
        self._batch_invariant = loader.batch_invariant
        rotation, _ = rotation_and_scales(weights[0])
        self.input_order = rotation.permutation

        stacks = projection_stacks(spec, weights, output_order)
        if len(stacks) == 1:
            matrix = scaled(loader.matrix(stacks[0], weights), spec.scale)
            product = _Product(matrix, _stack_bias(bias, stacks[0]), None, spec.activation, spec.gated)
            self._inputs = [_SharedInput(InputQuantizer(weights[0], norm, loader, permuted=permuted_input), [product])]
        else:
            self._inputs = _load_separately(spec, stacks, weights, bias, norm, loader)

    @cached_property
    def nbytes(self) -> int:
        return sum(product.matrix.nbytes for shared in self._inputs for product in shared.products)

    def ops(self, x: Tensor, out: Tensor, work: Workspace, combine: Combine = Combine.STORE) -> Iterator[Op]:
        """See `ProjectionLike.ops`."""
        for shared in self._inputs:
            yield from shared.quantizer.ops(x, work)
            for product in shared.products:
                yield Matmul(
                    shared.quantizer.output(work),
                    product.matrix,
                    out if product.columns is None else out[:, product.columns],
                    product.bias,
                    activation=product.activation,
                    gated=product.gated,
                    combine=combine if product.combine is None else product.combine,
                    batch_invariant=self._batch_invariant,
                )

    def ops_from(self, first_column: int, x: Tensor, out: Tensor, work: Workspace) -> Iterator[Op]:
        """Like `ops`, but it may leave the columns of `out` before `first_column` as they are."""
        for op in self.ops(x, out, work):
            if isinstance(op, Matmul) and op.out is out and not op.gated:
                first = first_column - first_column % TILE_ROWS
                bias = None if op.bias is None else op.bias[first:]
                yield replace(op, weight=op.weight.row_range(first, op.weight.rows), out=out[:, first:], bias=bias)
            else:
                yield op


def _load_separately(
    spec: ProjectionSpec,
    stacks: Sequence[Stack],
    weights: Sequence[Weight],
    bias: Tensor | None,
    norm: LoadedNorm | None,
    loader: Loader,
) -> list[_SharedInput]:
    """Loads a product for each of a projection's modules. Neighbours share their prepared input where they can."""
    inputs: list[_SharedInput] = []
    first_row = 0
    previous: Weight | None = None
    for stack, weight in zip(stacks, weights, strict=True):
        rows = slice(first_row, first_row + weight.rows)
        matrix = scaled(loader.matrix(stack, [weight]), spec.scale)
        own_bias = None if bias is None else _stack_bias(bias[rows], stack)
        if not spec.gated:
            product = _Product(matrix, own_bias, rows, spec.activation)
        elif previous is None:  # The gate stores its activations, and the up matrix then multiplies them in place.
            product = _Product(matrix, own_bias, None, spec.activation)
        else:
            product = _Product(matrix, own_bias, None, Activation.NONE, combine=Combine.MULTIPLY)

        if previous is not None and _take_the_same_input(previous, weight):
            inputs[-1].products.append(product)
        else:
            inputs.append(_SharedInput(InputQuantizer(weight, norm, loader), [product]))
        first_row = rows.stop
        previous = weight
    return inputs


def _take_the_same_input(first: Weight, second: Weight) -> bool:
    return first.basis is second.basis and (first.codebook is None) == (second.codebook is None)


def _stack_bias(bias: Tensor | None, stack: Stack) -> Tensor | None:
    """The bias in the order of the stack's rows."""
    return None if bias is None else padded_bias(bias[stack.row_indices()])


def scaled(matrix: Matrix, factor: float) -> Matrix:
    """The matrix times a factor, which goes into its row scales. The codes are shared."""
    return matrix if factor == 1 else replace(matrix, scales=matrix.scales * factor)


def joined_bias(spec: ProjectionSpec, loader: Loader) -> Tensor | None:
    """The biases of a projection's modules, one after another, or None if they have none."""
    biases = [loader.vector(f"{linear.name}.bias") for linear in spec.linears if linear.bias]
    return torch.cat(biases) if biases else None


def padded_bias(bias: Tensor | None) -> Tensor | None:
    """A copy of the bias, filled up with zeros to whole tiles."""
    return None if bias is None else pad(bias, (0, -len(bias) % TILE_ROWS)).clone()
