"""Whole models on every instruction set, against the portable one. tests/kernels/ holds each op to its reference."""

import pytest
import torch

import orbitquant
from orbitquant.kernels.cpu import INSTRUCTION_SETS
from tests.backends import named_backend, relative_error
from tests.tiny_models import random_ids


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_moe_text"])
@pytest.mark.parametrize("target", INSTRUCTION_SETS)
def test_a_target_agrees_with_the_portable_one_and_its_prompt_with_its_steps(tiny, target, family):
    options, ids = dict(calibration="none", kv="int8", max_length=64), random_ids(40)
    model, portable = (
        orbitquant.load(tiny(family), backend=named_backend(name), **options) for name in (target, "portable")
    )
    logits = model.logits(ids, prefill=36)
    assert relative_error(logits, portable.logits(ids, prefill=36)) < 0.02  # A last bit can tip an INT8 level.
    assert torch.equal(logits, model.logits(ids, prefill=7))
