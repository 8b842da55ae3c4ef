"""The position tables, which are filled only as far as they are needed."""

import math

import torch

import orbitquant
from orbitquant.runtime.families.layer_specs import RopeSpec
from orbitquant.runtime.network.positions import PositionTables
from tests.tiny_models import random_ids

CPU = torch.device("cpu")
SPEC = RopeSpec(1e4 ** -(torch.arange(5) / 5), long_frequencies=1e6 ** -(torch.arange(5) / 5))


def test_a_table_has_the_same_bits_and_address_however_it_was_filled():
    whole = PositionTables(9000, CPU)
    gradual = PositionTables(9000, CPU, on_demand=True)
    tables = gradual.rope(SPEC).table, gradual.query_scales(0.1, 100)
    for end in (1, 130, 77, 5000, 9088):
        gradual.fill(end)
    assert torch.equal(tables[0], whole.rope(SPEC).table)
    assert torch.equal(tables[1], whole.query_scales(0.1, 100))


def test_a_row_is_the_rounded_function_of_its_float32_angle():
    table = PositionTables(9000, CPU).rope(SPEC).table
    for first_row, frequencies in ((0, SPEC.frequencies), (9000, SPEC.long_frequencies)):
        for position in range(0, 9000, 97):
            angles = (position * frequencies).tolist()
            assert torch.equal(
                table[first_row + position], torch.tensor([*map(math.cos, angles), *map(math.sin, angles)])
            )


def test_a_short_prompt_fills_little_of_a_long_model_s_tables_and_gets_the_same_logits(tiny):
    folder, options = tiny(max_position_embeddings=262144), dict(calibration="none", device="cpu")
    long, short = orbitquant.load(folder, **options), orbitquant.load(folder, max_length=300, **options)
    assert torch.equal(long.logits(random_ids(200), prefill=100), short.logits(random_ids(200), prefill=100))
    assert (long.max_length, long.network.tables._filled) == (262144, 256)
