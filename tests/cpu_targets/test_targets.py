"""Whole models have the same bits on every instruction set. tests/kernels/ holds each op to its reference."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import orbitquant
from orbitquant.kernels.cpu import INSTRUCTION_SETS
from tests.backends import named_backend
from tests.tiny_models import random_ids

# Between them they have every op, activation, weight format and cache type.
CASES = {
    "gemma4_text": dict(kv="int8"),
    "qwen3_5_moe_text": dict(kv="int8", full_head=False),
    "qwen2": dict(kv="bf16", recipe="w8"),
    "granitemoehybrid": dict(kv="int8", recipe="w4a4"),
    "gpt_oss, MXFP4": dict(kv="int8"),
    "phi": dict(kv="bf16", recipe="none"),
}
# One worker takes all of a target's cases, so that the other does not wait while it is compiled.
TARGETS = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in INSTRUCTION_SETS]
SAMPLING = dict(max_new_tokens=4, seed=1, temperature=1.5, top_k=0, top_p=0.9, min_p=0.001, ignore_eos=True)


@pytest.mark.parametrize("family", CASES)
@pytest.mark.parametrize("target", TARGETS)
def test_a_target_has_the_portable_ones_bits_in_prompts_and_in_steps(tiny, target, family):
    folder = tiny(family, hidden_act="gelu") if family == "phi" else tiny(family)
    options, ids = dict(calibration="none", max_length=128, **CASES[family]), random_ids(70)
    model, portable = (orbitquant.load(folder, backend=named_backend(name), **options) for name in (target, "portable"))
    assert torch.equal(model.logits(ids, prefill=66), portable.logits(ids, prefill=7))
    assert model.generate(ids[:3], **SAMPLING).token_ids == portable.generate(ids[:3], **SAMPLING).token_ids


_LOAD_AND_SAVE = """
import sys, orbitquant
from safetensors.torch import save_file
results = {}
for folder in sys.argv[2:]:
    model = orbitquant.load(folder, full_head=False, device="cpu")
    coarse = model.network.head.coarse
    results[f"{folder} logits"] = model.logits(list(range(3, 300)), prefill=297)
    results[f"{folder} coarse head"] = coarse.matrix.scales
    results[f"{folder} mean row"] = coarse.mean_row
save_file(results, sys.argv[1])
"""


def test_what_torch_computes_at_load_does_not_depend_on_its_instruction_set(tiny, cli, tmp_path):
    folders = [tmp_path / family for family in ("ministral3", "qwen3_5_text")]
    for folder in folders:
        source = tiny(folder.name, head_dim=128)
        assert cli("quantize", "--model", source, "--output", folder, "--calibration", "none")[0] == 0

    def results(name, **variables):
        environment = os.environ | variables | {"ORBITQUANT_CACHE": str(tmp_path / f"cache of {name}")}
        subprocess.run([sys.executable, "-c", _LOAD_AND_SAVE, tmp_path / name, *folders], env=environment, check=True)
        return load_file(tmp_path / name)

    native, plain = results("native"), results("plain", ATEN_CPU_CAPABILITY="default", MKL_CBWR="COMPATIBLE")
    assert [name for name in native if not torch.equal(native[name], plain[name])] == []
