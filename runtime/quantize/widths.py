"""How many bits each matrix gets."""

import math
from collections.abc import Iterator, Mapping, Sequence

from orbitquant.formats.checkpoint import Linear
from orbitquant.runtime.families.architecture import LayerSpec, ProjectionSpec

_Projections = tuple[ProjectionSpec, ...]  # Those that run as one matrix.


def choose_widths(layers: Sequence[LayerSpec], bits: float, costs: Mapping[ProjectionSpec, float]) -> dict[Linear, int]:
    """Gives each matrix one of the two whole widths around `bits`, so that their mean comes closest below it.

    A further bit saves about the same share of any matrix's cost, so it goes to those that cost most for each weight.
    Without costs, all count alike, so small ones win.
    """
    sizes = {stack: sum(map(_count_weights, stack)) for layer in layers for stack in _stacks(layer)}

    def cost_per_weight(stack: _Projections) -> float:
        return sum(costs.get(projection, 1) for projection in stack) / sizes[stack]

    narrow = math.floor(bits)
    spare_bits = (bits - narrow) * sum(sizes.values())
    widths = {}
    for stack in sorted(sizes, key=cost_per_weight, reverse=True):
        width = narrow
        if sizes[stack] <= spare_bits:
            spare_bits -= sizes[stack]
            width += 1
        widths |= {linear: width for projection in stack for linear in projection.linears}
    return widths


def _stacks(layer: LayerSpec) -> Iterator[_Projections]:
    """The projections that run as one matrix. Each stack has one width, so that mixing widths adds no launch."""
    of_experts: set[ProjectionSpec] = set()
    if layer.experts:
        ups = tuple(mlp.up for mlp in layer.experts.mlps)
        downs = tuple(mlp.down for mlp in layer.experts.mlps)
        yield ups
        yield downs
        of_experts = {*ups, *downs}
    for projection in layer.projections:
        if projection not in of_experts:
            yield (projection,)


def _count_weights(projection: ProjectionSpec) -> int:
    return sum(linear.outputs * linear.inputs for linear in projection.linears)
