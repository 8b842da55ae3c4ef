"""Estimates from a model's description alone how large it is once quantized, and what quantizing it takes."""

import math
from collections.abc import Iterable

from orbitquant.formats.checkpoint import Linear
from orbitquant.formats.ngram_rows import record_bytes
from orbitquant.formats.tiling import padded_columns
from orbitquant.method.mxfp4 import MXFP4_BITS
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.network.ngram_table import hash_count

_GROUPED_INT8_BITS = 8.5  # With a bfloat16 scale for every 32 weights.
_ROW_BYTES = 4  # The mean for a row's scale and its place in a stack.
_COLUMN_BYTES = 2  # A channel scale.


def stored_bytes(architecture: Architecture, recipe: str, bits: float, *, coarse_head: bool = True) -> int:
    """The size of a quantized model's weights, if the layers of a 4-bit recipe have this mean width.

    It leaves out any tower and n-gram table. `coarse_head` says whether to count the head's 4-bit copy, which is always
    stored but not always loaded.
    """
    tables = architecture.tables
    of_indexers = architecture.index_linears
    layers = [linear for linear in architecture.linears() if linear not in tables and linear not in of_indexers]
    total = _matrix_bytes(layers, _GROUPED_INT8_BITS if recipe == "w8" else bits)
    total += _matrix_bytes(of_indexers, _GROUPED_INT8_BITS if recipe == "w8" else 8)
    total += _matrix_bytes(tables, 16 if recipe == "w4a4" else 8)
    if coarse_head and recipe != "w4a4":
        total += _matrix_bytes(architecture.head.linears, 4)
    return total + 2 * sum(map(math.prod, architecture.shapes().values()))


def ngram_table_bytes(architecture: Architecture) -> int:
    """The size of a quantized model's n-gram tables, which take room only on disk."""
    return sum(table.rows * record_bytes(table.width // hash_count(table)) for table in architecture.ngram_tables)


def largest_layer_weights(architecture: Architecture) -> int:
    """The number of weights in the largest layer, with all its experts."""
    return max(
        count_weights(linear for projection in layer.projections for linear in projection.linears)
        for layer in architecture.stored_layers
    )


def count_weights(linears: Iterable[Linear]) -> int:
    return sum(linear.outputs * linear.inputs for linear in linears)


def _matrix_bytes(linears: Iterable[Linear], bits: float) -> int:
    total = 0.0
    for linear in linears:
        own_bits = MXFP4_BITS if linear.mxfp4 else bits
        total += linear.outputs * (padded_columns(linear.inputs) * own_bits / 8 + _ROW_BYTES)
        total += linear.inputs * _COLUMN_BYTES
    return int(total)
