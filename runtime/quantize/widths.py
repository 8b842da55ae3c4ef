"""How many bits each matrix gets."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from orbitquant.formats.checkpoint import Linear
from orbitquant.runtime.families.layer_specs import LayerSpec, ProjectionSpec
from orbitquant.runtime.store.sizes import count_weights

Projections = tuple[ProjectionSpec, ...]  # A stack: those that run as one matrix.

OUTLIER_BITS = 8
_FEWEST_BITS = 3


def choose_widths(
    layers: Sequence[LayerSpec],
    bits: float,
    costs: Mapping[ProjectionSpec, float],
    outliers: Collection[Projections] = (),
) -> dict[Linear, int]:
    """Gives the outliers 8 bits, and each other matrix one of two widths, so that the mean comes closest below `bits`.

    A further bit saves about the same share of any matrix's cost, so it goes to those that cost most for each weight.
    Without costs, all count alike, so small ones win. No matrix has fewer than 3 bits, so near that mean the outliers'
    bits come on top.
    """
    sizes = {stack: stack_weights(stack) for layer in layers for stack in stacks_of(layer)}
    others = [stack for stack in sizes if stack not in outliers]
    other_weights = sum(sizes[stack] for stack in others)
    bits_left = bits * sum(sizes.values()) - OUTLIER_BITS * sum(sizes[stack] for stack in outliers)
    narrow = max(math.floor(bits_left / max(other_weights, 1)), _FEWEST_BITS)
    spare_bits = bits_left - narrow * other_weights

    def cost_per_weight(stack: Projections) -> float:
        return sum(costs.get(projection, 1) for projection in stack) / sizes[stack]

    widths = dict.fromkeys(outliers, OUTLIER_BITS)
    for stack in sorted(others, key=cost_per_weight, reverse=True):
        widths[stack] = narrow
        if sizes[stack] <= spare_bits:
            spare_bits -= sizes[stack]
            widths[stack] += 1
    return {linear: width for stack, width in widths.items() for projection in stack for linear in projection.linears}


def stacks_of(layer: LayerSpec) -> Iterator[Projections]:
    """The projections that run as one matrix. Each stack has one width, so that mixing widths adds no launch.

    Experts in MXFP4 are left out, since they are never rounded, and so is an indexer's projection, which has 8 bits.
    """
    of_experts: set[ProjectionSpec] = set()
    if layer.experts:
        ups = tuple(mlp.up for mlp in layer.experts.mlps)
        downs = tuple(mlp.down for mlp in layer.experts.mlps)
        if not ups[0].is_mxfp4:
            yield ups
            yield downs
        of_experts = {*ups, *downs}
    for projection in layer.projections:
        if projection not in of_experts and projection != layer.index_projection:
            yield (projection,)


def stack_weights(stack: Projections) -> int:
    return count_weights(linear for projection in stack for linear in projection.linears)
