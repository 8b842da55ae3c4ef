"""Ways to generate text, each as a function that does one turn and gives its tokens per second."""

import contextlib
import json
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml  # type: ignore[import-untyped, unused-ignore]
import torch

from benchmarks import models
from benchmarks.harness import Figures, seconds
from orbitquant.kernels.op import Op
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.text.model import Model, Stream
from orbitquant.runtime.text.prompts import Settings

Contender = Callable[[], Figures]


def ours(model: Model, prompt_tokens: int, new_tokens: int, **changes: Any) -> Contender:
    """The public call, with sampling and detokenizing."""
    settings = Settings(new_tokens + 1, seed=0, ignore_eos=True, **changes)

    def turn() -> Figures:
        timing = model.start(models.prompt(prompt_tokens), settings).finish().timing
        return {"prefill/s": timing.prefill_tokens_per_s, "decode/s": timing.decode_tokens_per_s}

    return turn


def ours_after(model: Model, positions: int, new_tokens: int, **changes: Any) -> Contender:
    """The same behind a long prompt, which only the first turn prefills."""
    prompt, settings = models.prompt(positions), Settings(new_tokens + 1, seed=0, ignore_eos=True, **changes)
    options = replace(model.placed.decoding, capture_sampling=settings.capture_sampling)
    decoder = Decoder.for_request(model.network, options, model.begin_reply(prompt, settings)[0].request)

    def turn() -> Figures:
        result = Stream(model.run(model.begin_reply(prompt, settings)[0], decoder, reuse_cache=True)).finish()
        return {"decode/s": result.timing.decode_tokens_per_s}

    return turn


@contextlib.contextmanager
def step_ops(model: Model, positions: int, steps: int) -> Iterator[Sequence[Op]]:
    """The ops of a decode step behind a prompt. Within the block they may be run `steps` times."""
    request = model.begin_reply(models.prompt(positions), Settings(steps + 2, seed=0, ignore_eos=True))[0].request
    decoder = Decoder.for_request(model.network, model.placed.decoding, request)
    decoder.admit(request)
    yield decoder._recorded(1)[0].program.ops


def transformers(name: str, device: torch.device, prompt_tokens: int, new_tokens: int) -> Contender:
    """`generate` in BF16, on random weights of the model's shape."""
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
        first_s, all_s = generating_s(1), generating_s(new_tokens + 1)
        return {"prefill/s": prompt_tokens / first_s, "decode/s": new_tokens / (all_s - first_s)}

    return turn


def llama_cpp(
    python: Path, gguf: Path, threads: int, prompt_tokens: int, new_tokens: int, *, rewind: bool
) -> Contender:
    """Forward passes only, in a process of its own. With `rewind`, only the first turn prefills."""
    job = dict(gguf=str(gguf), threads=threads, prompt=models.prompt(prompt_tokens), new=new_tokens, rewind=rewind)
    command = [str(python), "-P", str(Path(__file__).with_name("llama_cpp_worker.py"))]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    assert worker.stdin and worker.stdout
    requests, answers = worker.stdin, worker.stdout
    print(json.dumps(job), file=requests)

    def turn() -> Figures:
        print(file=requests)
        if not (answer := answers.readline()):
            raise SystemExit(f"llama.cpp did not run {gguf}; its message is above.")
        return dict(json.loads(answer))

    return turn


def with_gpu_readings(turn: Contender, device: torch.device) -> Contender:
    """On a GPU, repeats the turn for a second, since the energy counter moves only every 20 to 100 ms."""
    if device.type != "cuda":
        return turn
    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
    except pynvml.NVMLError:  # Containers may lack the library, and MIG slices and virtual GPUs the counter.
        return turn

    def measured() -> Figures:
        before_mj, began = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu), time.perf_counter()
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
