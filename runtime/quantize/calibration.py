"""Quantizes a model a layer at a time, while sample sequences pass through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from orbitquant.formats.checkpoint import ACTIVATIONS, Linear
from orbitquant.kernels.backend import TorchBackend
from orbitquant.kernels.cache import Cache
from orbitquant.kernels.recurrent import States
from orbitquant.method.rounding import channel_scales
from orbitquant.method.weights import Basis, Weight
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.layer_specs import LayerSpec, ProjectionSpec
from orbitquant.runtime.network.experts import folds_channel_scales
from orbitquant.runtime.network.layer import Layer
from orbitquant.runtime.network.mixers import AttentionMixer, MixTokens, PromptSpan
from orbitquant.runtime.network.network import Embedding, LayerInputs
from orbitquant.runtime.network.ngram_table import NgramTable, latest_tokens
from orbitquant.runtime.network.projection import LoadedNorm, Loader
from orbitquant.runtime.network.workspace import Workspace
from orbitquant.runtime.quantize.error_feedback import round_with_feedback
from orbitquant.runtime.quantize.float_layer import (
    CalibrationSequence,
    FloatLayer,
    FloatProjection,
    Product,
    normalized,
)
from orbitquant.runtime.quantize.methods import Method
from orbitquant.runtime.quantize.nearest import NearestRounding
from orbitquant.runtime.quantize.outliers import find_outliers
from orbitquant.runtime.quantize.sensitivity import Sensitivity, head_gradients, measure_sensitivity
from orbitquant.runtime.quantize.widths import OUTLIER_BITS, Projections, choose_widths, stacks_of

Weights = dict[Linear, Weight]

_FEEDBACK_SCALE_POWER = 0.125  # Under error feedback, a channel's scale is this power of its energy.
_PRIOR_TOKENS = 32  # An expert's channel scales assume so many even tokens beside those that it has seen.


class CausalMixing:
    """Runs each layer's mixer over one whole sequence, in which a token sees those before it."""

    def __init__(self, rows: Tensor, new_cache: Callable[[Layer], Cache] | None = None) -> None:
        """`new_cache` gives an attention layer its empty cache. The default one has room for just these rows."""
        self._rows = rows
        self._new_cache = new_cache or self._fitting_cache
        self._shared_caches: dict[str, Cache] = {}

    def __copy__(self) -> "CausalMixing":
        """One for a copy of the sequence, whose later layers share their keys and values only among themselves."""
        twin = CausalMixing(self._rows, self._new_cache)
        twin._shared_caches = dict(self._shared_caches)
        return twin

    def __call__(self, layer: Layer) -> MixTokens:
        mixer = layer.mixer
        span = PromptSpan(0, 0)
        if not isinstance(mixer, AttentionMixer):
            state = torch.zeros(1, mixer.state_size, device=self._rows.device)
            return partial(mixer.ops, States(self._rows, state, is_prompt=True))
        name = mixer.spec.shared_cache
        if name and not mixer.spec.stores:
            return partial(mixer.ops, self._rows, self._shared_caches[name], span)
        cache = self._new_cache(layer)
        if name:  # Gradients go through one layer at a time, so later layers get it detached.
            self._shared_caches[name] = replace(cache, keys=cache.keys.detach(), values=cache.values.detach())
        return partial(mixer.ops, self._rows, cache, span)

    def _fitting_cache(self, layer: Layer) -> Cache:
        return layer.attention.empty_cache(1, len(self._rows), torch.float32)


class Calibration:
    """Fits the rounding of each matrix to the inputs that it gets from sample sequences.

    Call `embed`, `find_outliers` and `choose_widths` first, then `layer` for each layer in order, and last `head`.
    """

    def __init__(self, architecture: Architecture, nearest: NearestRounding, method: Method, bits: float) -> None:
        """`bits` is the mean width of the layers' codes."""
        self._architecture = architecture
        self._nearest = nearest
        self._method = method
        self._bits = bits
        self._uses_feedback = nearest.recipe != "w8"  # It gains nothing at 8 bits.
        self._sensitivity = Sensitivity()  # Until it is measured, all tokens count alike.
        self._outliers: list[Projections] = []
        self._without_channel_scales = {
            mlp.down
            for layer in architecture.layers
            if layer.experts and not folds_channel_scales(layer.experts)
            for mlp in layer.experts.mlps
        }
        self.loader = Loader(nearest.source, TorchBackend(nearest.device, torch.float32), ACTIVATIONS["none"])

    def embed(self, sequences: Sequence[Sequence[int]]) -> list[CalibrationSequence]:
        """Turns sequences of token ids into samples that are ready for the first layer."""
        architecture = self._architecture
        samples = []
        for table, rows in self._own_rows(architecture.embedding, sequences):
            residual = torch.zeros(len(rows), architecture.residual_width, device=rows.device)
            embedding = Embedding.of_tokens(architecture, table, self.loader.backend.matrix(table), self.loader)
            embedding.op(rows, residual[:, : architecture.width]).reference()
            samples.append(CalibrationSequence(residual, CausalMixing(rows)))
        return self._with_ngrams(self._with_layer_inputs(samples, sequences), sequences)

    def _with_ngrams(
        self, samples: list[CalibrationSequence], sequences: Sequence[Sequence[int]]
    ) -> list[CalibrationSequence]:
        """Adds the embeddings of their n-grams to the samples, if the model has such tables."""
        tables = [NgramTable(spec, self._nearest.source) for spec in self._architecture.ngram_tables]
        completed = []
        for sample, ids in zip(samples, sequences, strict=True):
            ngrams = {}
            for table in tables:
                embeddings = table.embeddings(latest_tokens(list(ids), len(ids), table.spec.ngram_size))
                ngrams[table.spec] = embeddings.to(self._nearest.device)
            completed.append(replace(sample, ngrams=ngrams))
        return completed

    def _with_layer_inputs(
        self, samples: list[CalibrationSequence], sequences: Sequence[Sequence[int]]
    ) -> list[CalibrationSequence]:
        """Adds each layer's own input to the samples, if the model has such inputs."""
        spec = self._architecture.layer_inputs
        if spec is None:
            return samples
        projection = FloatProjection(spec.projection, self.loader)
        readers = [layer.own_input for layer in self._architecture.layers if layer.own_input]
        completed = []
        for sample, (table, rows) in zip(samples, self._own_rows(spec.table, sequences), strict=True):
            inputs = torch.empty(len(rows), table.columns, device=rows.device)
            work = Workspace(len(rows), rows.device)
            for op in LayerInputs(spec, self.loader, table, projection).ops(rows, sample.residual, inputs, work):
                op.reference()
            own_inputs = dict(zip(readers, inputs.chunk(len(readers), dim=1), strict=True))
            completed.append(replace(sample, own_inputs=own_inputs))
        return completed

    def _own_rows(self, linear: Linear, sequences: Sequence[Sequence[int]]) -> Iterator[tuple[Weight, Tensor]]:
        """For each sequence, a table of just its tokens, and the rows that read that table from top to bottom."""
        table = self._nearest.source.weight(linear)
        for ids in sequences:
            rows = PromptSpan(0, 0).rows(range(len(ids))).to(self._nearest.device)
            yield table.select(torch.tensor(ids)), rows

    def find_outliers(self, samples: Sequence[CalibrationSequence], advance: Callable[[int], None]) -> None:
        """Finds the matrices that need 8 bits, from freshly embedded samples. `advance` is called for each layer."""
        if self._nearest.recipe == "w4a8":
            self._outliers = find_outliers(self._architecture, self.loader, samples, self._round_in_place, advance)
        else:
            advance(len(self._architecture.layers))

    def choose_widths(
        self,
        layers: Sequence[LayerSpec],
        samples: Sequence[CalibrationSequence],
        advance: Callable[[int], None],
        final_gradients: Callable[[Sequence[Tensor]], list[Tensor]] | None = None,
        *,
        weigh_tokens: bool = False,
    ) -> None:
        """Gives more bits to the costliest matrices of these layers. `advance` is called twice for each layer.

        The samples must be freshly embedded. With `weigh_tokens`, they are also the ones that will be calibrated on.
        """
        outliers = [stack for layer in layers for stack in stacks_of(layer) if stack in self._outliers]
        sensitivity = Sensitivity()
        if self._uses_feedback and (weigh_tokens or outliers or self._bits % 1):
            final_gradients = final_gradients or partial(head_gradients, self._architecture, self.loader)
            sensitivity = measure_sensitivity(layers, self.loader, samples, final_gradients, advance)
        else:
            advance(2 * len(layers))
        self._nearest.widths |= choose_widths(layers, self._bits, sensitivity.costs, outliers)
        if weigh_tokens:
            self._sensitivity = sensitivity

    def layer(self, spec: LayerSpec, samples: Sequence[CalibrationSequence], positions: int) -> Weights:
        """Quantizes a layer and advances the samples through it. No sample may reach past `positions`."""
        layer = FloatLayer(spec, self.loader, positions)
        weights: Weights = {}
        # The samples advance in lockstep, and all stop just before the same projection.
        for products in zip(*map(layer.products, samples), strict=True):
            weights |= self._round(layer, products)
        return weights

    def _round(self, layer: FloatLayer, products: Sequence[Product]) -> Weights:
        """Quantizes the projection that these products of a layer share."""
        projection = products[0].projection.spec
        if projection.is_mxfp4:
            return {linear: self._nearest.weight(linear) for linear in projection.linears}
        is_expert = projection not in layer.projections
        is_outlier = self._nearest.widths.get(projection.linears[0]) == OUTLIER_BITS
        if self._uses_feedback and not is_outlier and (self._method.thorough or not is_expert):
            return self._round_with_feedback(products, is_expert=is_expert)
        if is_expert:
            return self._round_scaled(projection, _expert_energies(products))
        return self._round_scaled(projection, _energies(product.inputs for product in products))

    def _round_in_place(self, layer: FloatLayer, products: Sequence[Product]) -> None:
        """Replaces the float matrix that these products share by its rounded values."""
        weights = self._round(layer, products).values()
        rounded = [weight.basis.original_weights(weight.dequantize()) for weight in weights if weight.basis]
        products[0].projection.matrix.copy_(torch.cat(rounded))

    def layer_inputs(self, samples: Sequence[CalibrationSequence]) -> Iterator[tuple[Linear, Weight]]:
        """Quantizes the matrices that make each layer's own input, if any. The samples must be freshly embedded."""
        spec = self._architecture.layer_inputs
        if spec is None:
            return
        yield spec.table, self._nearest.weight(spec.table)
        yield from self._round_scaled(spec.projection, _energies(sample.residual for sample in samples)).items()

    def head(self, samples: Sequence[CalibrationSequence]) -> Weights:
        """Quantizes the head. The samples must have passed through all layers."""
        head = self._architecture.head
        norm = LoadedNorm(head.norm, self.loader) if head.norm else None
        return self._round_scaled(
            head, _energies(normalized(each.residual[:, : head.inputs], norm) for each in samples)
        )

    def _basis(self, projection: ProjectionSpec, scales: Tensor) -> Basis:
        """A projection's basis, with these channel scales if it can have any."""
        return self._nearest.basis(projection.inputs, None if projection in self._without_channel_scales else scales)

    def _round_scaled(self, projection: ProjectionSpec, energies: Tensor) -> Weights:
        """Rounds a projection to nearest, with the channel scales that suit these input energies."""
        basis = self._basis(projection, channel_scales(energies))
        return {linear: self._nearest.weight(linear, basis) for linear in projection.linears}

    def _round_with_feedback(self, products: Sequence[Product], *, is_expert: bool) -> Weights:
        """Quantizes the projection that these products share, and replaces its float matrix with the result.

        The products then run on the rounded weights, so later ones are calibrated on the inputs they will really get.
        """
        projection = products[0].projection
        spec = projection.spec
        inputs = torch.cat(list(self._sensitivity.weighted(spec, [product.inputs for product in products])))
        feedback = self._method.feedback
        energies = _energies([inputs])  # The diagonal toward which the Hessian is pulled.
        scale_energies = energies  # What the channel scales follow.
        if is_expert:
            tokens = _count_tokens(products)
            scale_energies = _expert_energies(products)
            if tokens:  # The diagonal takes the shape of those steadier energies, and keeps its own size.
                energies = scale_energies * (energies.mean() / scale_energies.mean().clamp_min(1e-30))
            else:
                energies = scale_energies
            # The pull adds uncorrelated tokens, at least a quarter as many as there are channels.
            least_pull = spec.inputs / (spec.inputs + 4 * tokens)
            feedback = replace(feedback, pull=max(feedback.pull, least_pull))

        basis = self._basis(spec, channel_scales(scale_energies, _FEEDBACK_SCALE_POWER))
        codebook = self._nearest.codebook_of(spec.linears[0])
        matrix = torch.cat([self._nearest.matrix(linear) for linear in spec.linears]).float()
        stacked = round_with_feedback(matrix, inputs, energies, basis, codebook, feedback, self._nearest.backend)
        projection.matrix.copy_(matrix)
        return _split_by_module(stacked, spec.linears)


def _split_by_module(stacked: Weight, linears: Sequence[Linear]) -> Weights:
    weights = {}
    first_row = 0
    for linear in linears:
        weights[linear] = stacked.select(slice(first_row, first_row + linear.outputs))
        first_row += linear.outputs
    return weights


def _energies(inputs: Iterable[Tensor]) -> Tensor:
    """Each channel's sum of squares [K], over all the inputs [tokens, K]."""
    return torch.stack([x.square().sum(dim=0) for x in inputs]).sum(dim=0)


def _count_tokens(products: Sequence[Product]) -> int:
    return sum(len(product.inputs) for product in products)


def _expert_energies(products: Sequence[Product]) -> Tensor:
    """Each channel's energy for an expert, which may have seen few tokens or none.

    All experts' up projections read one prepared input, so they go by all tokens. A down projection goes by its own.
    """
    pooled = [product.pooled_energies for product in products if product.pooled_energies is not None]
    if pooled:
        return torch.stack(pooled).sum(dim=0)
    own = _energies(product.inputs for product in products)
    tokens = _count_tokens(products)
    if tokens == 0:
        return torch.ones_like(own)
    return own + own.mean() * _PRIOR_TOKENS / tokens
