"""Whole models behind a long prompt: its prefill, decode after it, and whether reusing it changes any bit.

On a GPU it also times the prefill with PyTorch's attention, and reports the peak of memory.
"""

import argparse
from dataclasses import replace

import torch

from benchmarks import contenders, harness, models
from orbitquant.kernels.backend import Backend
from orbitquant.kernels.cuda import CudaBackend
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.text.model import TextModel


def reuse_is_exact(model: TextModel, positions: int, new: int) -> bool:
    """Whether a conversation goes on with the same bits from its cached last reply as from an empty cache."""
    settings = dict(max_new_tokens=new, seed=0, ignore_eos=True, logprobs=0)
    prompt = models.prompt(positions)
    conversation = prompt + model.generate(prompt, **settings).token_ids + prompt[:1]
    continued = model.generate(conversation, **settings)
    model.scheduler.clear_cache()
    afresh = model.generate(conversation, **settings)
    return continued.cached_tokens > positions and continued.logprobs == afresh.logprobs


def with_torch_attention(turn: contenders.Contender, backend: CudaBackend) -> contenders.Contender:
    def changed_turn() -> harness.Figures:
        usual = backend.tuning
        backend.tuning = replace(usual, torch_prompt_attention=True)
        try:
            return turn()
        finally:
            backend.tuning = usual

    return changed_turn


def measure(name: str, backend: Backend, arguments: argparse.Namespace) -> harness.Row:
    positions = arguments.positions
    new = arguments.new
    with models.load(name, LoadOptions(kv="int8", backend=backend, max_length=positions + 2 * new + 2)) as model:
        field = {"ours": contenders.ours(model, positions, new)}
        is_indexed = bool(model.network.architecture.index_linears)  # Such attention is never PyTorch's.
        if isinstance(backend, CudaBackend) and not is_indexed:
            field["torch"] = with_torch_attention(contenders.ours(model, positions, 1), backend)
        results = harness.interleaved(field, arguments.runs)
        row = {"model": name, **results["ours"], "reuse is exact": reuse_is_exact(model, positions, new)}
    if isinstance(backend, CudaBackend):
        row["prefill/s with PyTorch's attention"] = None if is_indexed else results["torch"]["prefill/s"]
        row["peak so far, GB"] = torch.cuda.max_memory_reserved(backend.device) / 1e9
    return row


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.set_defaults(runs=1)
    shapes = ["qwen3-8b-part", "qwen3-30b-a3b-part", "qwen3.5-4b-part", "qwen4-35b-a3b-part", "gpt-oss-20b-part"]
    flags.add_argument("--models", nargs="+", default=shapes, help="shapes, folders or hub ids")
    flags.add_argument("--positions", type=int, default=32000, help="tokens of the prompt")
    flags.add_argument("--new", type=int, default=32, help="decode steps in a turn")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    report.table("Long context", [measure(name, backend, arguments) for name in arguments.models])
    report.finish()


if __name__ == "__main__":
    main()
