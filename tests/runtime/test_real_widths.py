"""One layer at the widths of a real model of each family: the kernels against the torch ops."""

from functools import partial

import pytest
import torch

from benchmarks.models import SHAPES, RandomCheckpoint
from orbitquant.kernels.attention import AttentionSchedule
from orbitquant.kernels.cpu import CpuBackend
from orbitquant.kernels.recurrent import STATE_ROWS, States
from orbitquant.runtime.families import describe
from orbitquant.runtime.network.layer import Layer
from orbitquant.runtime.network.mixers import AttentionMixer, PromptSpan
from orbitquant.runtime.network.positions import PositionTables
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.network.workspace import Workspace
from orbitquant.runtime.store.placement import missing_kernels
from tests.backends import named_backend, relative_error


def config(family, width, inner, heads, kv_heads, **more):
    sizes = dict(hidden_size=width, intermediate_size=inner, num_attention_heads=heads, num_key_value_heads=kv_heads)
    return dict(model_type=family, num_hidden_layers=2) | sizes | more


GEMMA = config("gemma4_text", 5376, 21504, 32, 16, hidden_size_per_layer_input=0, attention_k_eq_v=True)
GEMMA |= dict(num_global_key_value_heads=4, layer_types=["sliding_attention", "full_attention"])
LAYERS = {
    "SmolLM2-360M": (config("llama", 960, 2560, 15, 5), 0),
    "Qwen3-0.6B": (config("qwen3", 1024, 3072, 16, 8, head_dim=128), 0),
    "Qwen2.5-0.5B": (config("qwen2", 896, 4864, 14, 2), 0),
    "OLMo-2-1B": (config("olmo2", 2048, 8192, 16, 16), 0),
    "Phi-2": (config("phi", 2560, 10240, 32, 32, partial_rotary_factor=0.4), 0),
    "Phi-4-mini": (config("phi3", 3072, 8192, 24, 8, partial_rotary_factor=0.75), 0),
    "GPT-2": (dict(model_type="gpt2"), 0),
    "Gemma-4-31B sliding": (GEMMA, 0),
    "Gemma-4-31B full": (GEMMA | dict(intermediate_size=256), 1),  # Its MLP is the one above.
    "Gemma-3-1B": (config("gemma3_text", 1152, 6912, 4, 1), 0),
    "Qwen3-30B-A3B": (config("qwen3_moe", 2048, 6144, 32, 4, head_dim=128, num_experts=16), 0),  # Of 128.
    "Qwen3.5-27B": (config("qwen3_5_text", 5120, 256, 24, 4, linear_num_value_heads=48), 0),
    "Granite-4.0-H-Tiny": (config("granitemoehybrid", 1536, 512, 12, 4, mamba_n_heads=48, mamba_d_state=128), 0),
    "Qwen4-35B-A3B": (SHAPES["qwen4-35b-a3b-part"] | dict(num_experts=8), 3),  # Of 256.
    "gpt-oss-20b": (SHAPES["gpt-oss-20b-part"] | dict(num_local_experts=2, num_experts_per_tok=2), 0),
    "LFM3-1.7B": (dict(model_type="lfm3", intermediate_size=256), 0),
}


def three_tokens_through(architecture, index, backend, run):
    """What the layer adds to them. They are rows of one step, and the later ones attend to the earlier."""
    torch.manual_seed(0)
    spec, device, checkpoint = architecture.layers[index], backend.device, RandomCheckpoint(architecture, "w4a8", 4.5)
    layer = Layer(spec, Loader(checkpoint, backend, checkpoint.activations), PositionTables(4, device))
    start, rows = torch.randn(3, architecture.residual_width), PromptSpan(0, 0).rows([0] * 3).to(device)
    residual, mixer = start.to(device, copy=True), layer.mixer
    if isinstance(mixer, AttentionMixer):
        mix = partial(mixer.ops, rows, mixer.empty_cache(1, 4, torch.int8), AttentionSchedule.ORDERED)
    else:
        mix = partial(
            mixer.ops, States(rows, torch.zeros(STATE_ROWS, mixer.state_size, device=device), is_prompt=False)
        )
    for op in layer.ops(residual, Workspace(3, device), mix):
        run(op)
    return residual.cpu() - start


@pytest.mark.parametrize("model", LAYERS)
def test_a_layer_at_real_widths(model, device):
    settings, index = LAYERS[model]
    architecture = describe(settings)
    assert missing_kernels(architecture, None) == []
    backends = [CpuBackend(2), named_backend("emulator")] if device == "cpu" else [named_backend("cuda")]
    expected = three_tokens_through(architecture, index, CpuBackend(2), lambda op: op.reference())
    for backend in backends:
        result = three_tokens_through(architecture, index, backend, lambda op, on=backend: on.record([op])())
        assert relative_error(result, expected) < 0.01  # A last bit can tip an INT8 level.
