"""The self-test's hyper-connections and n-gram embeddings, whose kernels serve steps and prompts alike."""

from collections.abc import Iterator

from torch import Tensor

from orbitquant.kernels.op import Op
from orbitquant.kernels.recurrent import STATE_ROWS, GatedConvolve, States
from orbitquant.kernels.self_test.inputs import WIDTH, Inputs
from orbitquant.kernels.streams import Inject, Merge, Recall

_COUNT = 4
_ALL_STREAMS = _COUNT * WIDTH
_TAPS = 4
_DILATION = 3
_EPS = 1e-6


def stream_ops(inputs: Inputs, results: dict[str, Tensor]) -> Iterator[Op]:
    """Yields the ops for a prompt and for a step with draft tokens, and names their outputs in `results`."""
    for name, count, is_prompt in (("many rows", 43, True), ("a few rows", 3, False)):
        streams, normalized, logits, keys, recalled, convolved = inputs.normal(6, count, _ALL_STREAMS)
        update, merged = inputs.normal(2, count, WIDTH)
        gates, next_gates = inputs.normal(2, count, _COUNT**2)
        weight, key_weight, out_weight = inputs.normal(3, _ALL_STREAMS)
        gate_weights = inputs.normal(_COUNT, _ALL_STREAMS)
        table = inputs.normal(1 if is_prompt else STATE_ROWS, (_TAPS - 1) * _DILATION * _ALL_STREAMS)
        states = States(inputs.prompt_rows(5, count), table, is_prompt)
        results[f"streams in {name}"] = streams
        results[f"gates in {name}"] = next_gates
        results[f"merged streams in {name}"] = merged
        results[f"gated convolutions in {name}"] = convolved
        results[f"gated convolutions' states in {name}"] = table

        yield Inject(streams, _COUNT, _EPS, weight, normalized, update, gates, False, gate_weights, next_gates)
        yield Merge(normalized, logits, merged)
        yield Recall(streams, normalized, keys, update, _EPS, key_weight, out_weight, recalled)
        taps = inputs.normal(_TAPS, _ALL_STREAMS)
        yield GatedConvolve(states, recalled, taps, convolved, logits, keys, _DILATION, silu=True)
