"""Gathers quantized modules, as they become ready, into the stacks that the loader will ask for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from orbitquant.formats.checkpoint import Linear, Stack, coarse_copy_of
from orbitquant.formats.checkpoint_writer import CheckpointWriter
from orbitquant.method.rounding import can_coarsen, coarsen
from orbitquant.method.weights import Basis, Weight
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.layer_specs import ExpertsSpec, MlpSpec, ProjectionSpec
from orbitquant.runtime.network.projection import rotation_and_scales
from orbitquant.runtime.network.stacks import experts_down_stack, experts_up_stack, projection_stacks

Weights = Mapping[Linear, Weight]


@dataclass(frozen=True)
class _Group:
    """Modules that must all be ready before any is written, since one's rotation decides another's row order."""

    linears: frozenset[Linear]
    stacks: Callable[[Weights], list[Stack]]


def write_weights(
    writer: CheckpointWriter, architecture: Architecture, weights: Iterable[tuple[Linear, Weight]]
) -> None:
    """Writes every matrix of a model, and the head's 4-bit copy. The modules may arrive in any order."""
    groups = {linear: group for group in _groups(architecture) for linear in group.linears}
    waiting: dict[Linear, Weight] = {}
    for linear, weight in weights:
        waiting[linear] = weight.to("cpu")
        if linear in architecture.head.linears and can_coarsen(weight):
            _write_coarse_copy(writer, linear, weight)
        group = groups[linear]
        if group.linears <= waiting.keys():
            for stack in group.stacks(waiting):
                writer.add_stack(stack, [waiting.pop(member) for member in stack.linears])


def _write_coarse_copy(writer: CheckpointWriter, head: Linear, weight: Weight) -> None:
    assert weight.basis is not None
    copy = coarse_copy_of(head)
    coarse, mean_row = coarsen(weight)
    # The copy reads the head's prepared input, so it stores no channel scales of its own.
    writer.add_stack(Stack((copy,)), [replace(coarse.to("cpu"), basis=Basis(weight.basis.rotation))])
    writer.add_tensor(f"{copy.name}.mean_row", mean_row)


def _groups(architecture: Architecture) -> Iterator[_Group]:
    for table in architecture.tables:
        yield _projection_group(ProjectionSpec((table,)))
    if architecture.layer_inputs:
        yield _projection_group(architecture.layer_inputs.projection)
    if architecture.draft_head:
        yield from map(_projection_group, architecture.draft_head.outer_projections)
    for layer in architecture.stored_layers:
        yield _projection_group(layer.qkv)
        yield _projection_group(layer.out)
        if layer.index_projection:
            yield _projection_group(layer.index_projection)
        if layer.streams:
            yield from map(_projection_group, layer.streams.projections)
        if layer.own_input:
            yield from map(_projection_group, layer.own_input.projections)
        if layer.mlp:
            yield _Group(_linears_of([layer.mlp]), partial(_mlp_stacks, layer.mlp))
        if layer.experts:
            yield _Group(_linears_of(layer.experts.mlps), partial(_experts_stacks, layer.experts))


def _linears_of(mlps: Iterable[MlpSpec]) -> frozenset[Linear]:
    return frozenset(linear for mlp in mlps for projection in mlp.projections for linear in projection.linears)


def _projection_group(spec: ProjectionSpec) -> _Group:
    def stacks(weights: Weights) -> list[Stack]:
        return projection_stacks(spec, [weights[linear] for linear in spec.linears], None)

    return _Group(frozenset(spec.linears), stacks)


def _mlp_stacks(spec: MlpSpec, weights: Weights) -> list[Stack]:
    up_weights = [weights[linear] for linear in spec.up.linears]
    down_weights = [weights[linear] for linear in spec.down.linears]
    rotation, _ = rotation_and_scales(down_weights[0])
    up_stacks = projection_stacks(spec.up, up_weights, rotation.permutation)
    return up_stacks + projection_stacks(spec.down, down_weights, None)


def _experts_stacks(spec: ExpertsSpec, weights: Weights) -> list[Stack]:
    rotation, _ = rotation_and_scales(weights[spec.mlps[0].down.linears[0]])
    return [experts_up_stack(spec, rotation.permutation), experts_down_stack(spec)]
