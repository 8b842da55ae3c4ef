"""Ways to generate text, each as a function that does one turn and gives its tokens per second."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pynvml  # type: ignore[import-untyped, unused-ignore]
import torch

from benchmarks import models
from benchmarks.harness import Figures, seconds
from orbitquant.kernels.op import Op
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.engine.sizes import context_bucket_for
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.model import TextModel

Contender = Callable[[], Figures]


def _with_own_scheduler(model: TextModel, *, prompt_cache: bool) -> TextModel:
    """The same weights, with a cache and recorded steps that no other contender touches."""
    twin = copy.copy(model)
    twin._scheduler = Scheduler(model.network, replace(model.scheduler.options, prompt_cache=prompt_cache))
    return twin


def ours(model: TextModel, prompt_tokens: int, new_tokens: int, **changes: Any) -> Contender:
    """Times the public call, with sampling and detokenizing. Every turn computes the whole prompt."""
    model = _with_own_scheduler(model, prompt_cache=False)
    keywords = _keywords(new_tokens) | changes

    def turn() -> Figures:
        timing = model.generate(models.prompt(prompt_tokens), **keywords).timing
        return {"prefill/s": timing.prefill_tokens_per_s, "decode/s": timing.decode_tokens_per_s}

    return turn


def ours_after(model: TextModel, positions: int, new_tokens: int, **changes: Any) -> Contender:
    """Times decoding behind a long prompt, which is prefilled now and reused by every turn."""
    model = _with_own_scheduler(model, prompt_cache=True)
    keywords = _keywords(new_tokens) | changes
    model.generate(models.prompt(positions), max_new_tokens=1)
    return lambda: {"decode/s": model.generate(models.prompt(positions), **keywords).timing.decode_tokens_per_s}


def _keywords(steps: int) -> dict[str, Any]:
    return dict(max_new_tokens=steps + 1, seed=0, ignore_eos=True)


@contextlib.contextmanager
def step_ops(model: TextModel, positions: int, steps: int) -> Iterator[Sequence[Op]]:
    """The ops of a decode step behind a prompt. Within the block they may be run `steps` times."""
    request = model.begin_reply(models.prompt(positions), Settings(**_keywords(steps + 1))).request
    scheduler = Scheduler(model.network, replace(model.scheduler.options, queue_depth=1))
    generation = Generation(request)
    with scheduler.submitted(generation):
        scheduler.run_until(lambda: len(generation.tokens) > 1)
        [sequence] = generation.sequences
        [[replay]] = scheduler.decoder.recorded_steps.values()
        has_pages = scheduler.decoder.cache.extend(sequence, sequence.final_length)
        if not has_pages or context_bucket_for(positions + 1) < sequence.final_length:
            raise SystemExit(f"{steps} steps do not fit behind {positions} positions. Ask for fewer runs.")
        yield replay.program.ops


def transformers(name: str, device: torch.device, prompt_tokens: int, new_tokens: int) -> Contender:
    """Times Transformers' `generate` in BF16, on random weights of the model's shape."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with device:
        model: Any = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**models.settings(name)), dtype=torch.bfloat16
        )
    ids = torch.tensor([models.prompt(prompt_tokens)], device=device)

    def generating_s(count: int) -> float:
        settings = dict(do_sample=True, temperature=0.7, top_k=40, top_p=0.95, pad_token_id=0)
        return seconds(lambda: model.generate(ids, min_new_tokens=count, max_new_tokens=count, **settings), device)

    def turn() -> Figures:
        first_s = generating_s(1)
        all_s = generating_s(new_tokens + 1)
        return {"prefill/s": prompt_tokens / first_s, "decode/s": new_tokens / (all_s - first_s)}

    return turn


def with_gpu_readings(turn: Contender, device: torch.device) -> Contender:
    """Adds a GPU's energy and clocks to a turn's figures.

    The turn is repeated for a second, since the energy counter moves only every 20 to 100 ms.
    """
    if device.type != "cuda":
        return turn
    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
    except pynvml.NVMLError:  # Containers may lack the library, and MIG slices and virtual GPUs the counter.
        return turn

    def measured() -> Figures:
        before_mj = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
        began = time.perf_counter()
        figures = turn()
        while time.perf_counter() - began < 1:
            figures = turn()
        watts = (pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) - before_mj) / 1000 / (time.perf_counter() - began)
        return {
            **figures,
            "J/token": watts / figures["decode/s"],
            "SM MHz": pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM),
            "memory MHz": pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_MEM),
        }

    return measured
