from dataclasses import replace

import pytest
import torch

import orbitquant
from orbitquant.kernels.attention import AttentionSchedule
from tests.backends import ORACLE, relative_error, run, run_beside_oracle
from tests.kernels.test_attention import CACHE_TYPES, attend, in_steps, prompt
from tests.tiny_models import edited_copy

SINKS = torch.tensor([6.0, -3.0, 9.5, -torch.inf, 0.0, 200.0])  # For two cache heads, with groups of three.


def with_sinks(build, **changes):
    def build_with_sinks(backend):
        [op], outputs = build(backend)
        return [replace(op, sinks=SINKS.to(backend.device), **changes)], outputs

    return build_with_sinks


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.int8, 0.03)])
def test_a_sink_takes_its_share_of_the_softmax(dtype, tolerance):
    torch.manual_seed(0)
    [op], _ = attend(torch.float32, [90])(ORACLE)
    [keys], [values] = op.cache.read(slice(0, 1), 0, 90)
    weights = (op.queries.view(2, 3, -1).double() @ keys.double().mT * op.scale).exp()
    expected = weights @ values.double() / (weights.sum(dim=-1, keepdim=True) + SINKS.double().view(2, 3, 1).exp())
    [result] = run(ORACLE, with_sinks(attend(dtype, [90])))
    assert relative_error(result.view(2, 3, -1), expected) < tolerance


@pytest.mark.parametrize("dtype", CACHE_TYPES)
@pytest.mark.parametrize("layout", AttentionSchedule)
@pytest.mark.parametrize("capacity, window", [(300, 0), (700, 0), (700, 128)])
def test_a_step_with_sinks_equals_the_reference(backend, dtype, layout, capacity, window):
    build = with_sinks(attend(dtype, [1, 0, capacity], 16, capacity=capacity, window=window), layout=layout)
    [(result, expected)] = run_beside_oracle(backend, build)
    assert relative_error(result, expected) <= (0 if dtype == torch.int8 else 1e-5)


@pytest.mark.parametrize("dtype", CACHE_TYPES)
@pytest.mark.parametrize("start, window, biased", [(0, 0, False), (500, 0, False), (500, 30, True)])
def test_a_prompt_with_sinks_equals_its_steps(backend, float32_sdpa, dtype, start, window, biased):
    build = with_sinks(prompt(dtype, start, 20, 16, window=window, biased=biased))
    [result], [in_torch] = run(backend, build), run(ORACLE, build)
    is_exact = dtype == torch.int8 or backend.name == "cpu"
    assert relative_error(result, *run(backend, in_steps(build, 8))) <= (0 if is_exact else 1e-4)
    assert relative_error(result, in_torch) <= (0 if dtype == torch.int8 and not biased else 1e-3)


def test_a_key_bias_of_zeros_is_left_out(tiny, tmp_path):
    def zero_one(tensors):
        tensors["model.layers.0.self_attn.k_proj.bias"].zero_()

    model = orbitquant.load(edited_copy(tiny("gpt_oss"), tmp_path / "model", tensors=zero_one), recipe="none")
    assert [layer.attention._key_bias is None for layer in model.network.layers] == [True, False]


def test_sinks_are_refused_beside_a_key_bias_that_does_not_wholly_turn():
    with pytest.raises(ValueError, match="must be stored in the cache"):
        run(ORACLE, with_sinks(attend(torch.int8, [5], biased=True)))
