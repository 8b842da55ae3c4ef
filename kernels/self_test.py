"""Checks a build before its first use on a kind of GPU: child processes compare a step and the GEMM with torch.

A faulty kernel can hang, or destroy its CUDA context. If that happens in a child, the caller can still use torch.
"""

import contextlib
import hashlib
import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import pynvml  # type: ignore[import-untyped, unused-ignore]
import torch
from torch import Tensor

from orbitquant.codebook import Codebook
from orbitquant.errors import one_line
from orbitquant.files import cache_folder, locked_folder, write_atomically
from orbitquant.kernels.attention import Attention, AttentionLayout
from orbitquant.kernels.backend import Backend, TorchBackend
from orbitquant.kernels.cache import PAGE_POSITIONS, Cache, count_pages
from orbitquant.kernels.candidates import Candidates
from orbitquant.kernels.commit import Commit
from orbitquant.kernels.cuda import CudaBackend
from orbitquant.kernels.draw import Draw
from orbitquant.kernels.embed import Embed
from orbitquant.kernels.experts import Blend, ExpertMatmul, Route, Routing
from orbitquant.kernels.extensions import Unavailable, load_extension
from orbitquant.kernels.graph import record_replay
from orbitquant.kernels.kv_append import KvAppend, Rope
from orbitquant.kernels.layouts import TILE_ROWS
from orbitquant.kernels.limits import MAX_BIASES
from orbitquant.kernels.matmul import Activation, Combine, Matmul
from orbitquant.kernels.matrix import Format, Matrix
from orbitquant.kernels.op import ROW, Op, absmax_int8
from orbitquant.kernels.recurrent import CONVOLUTION_TAPS, STATE_ROWS, Convolve, Gate, Recur, States
from orbitquant.kernels.rms_quant import Activations, Mixing, Norm, Normalize, RmsQuant
from orbitquant.kernels.scoring import SAMPLER, Scoring, Status, mask_words
from orbitquant.notes import remembered_sha256
from orbitquant.rotation import Rotation
from orbitquant.weights import GROUP_COLUMNS, Weight

TIMEOUT_S = 120
FAILURE_KEPT_S = 3600  # A busy machine can fail the check too, so a failure is tried again later.
TOLERANCE = 0.05  # Relative L2 error. One INT8 level that rounds the other way spreads through the later layers.

_STEPS, _WIDTH, _HEAD_SIZE, _VOCABULARY = 3, 256, 64, 2560
_POSITIONS = (300, 5)  # The first row's attention spans two chunks, and the second's spans one.
_GEMM_ROWS, _GEMM_COLUMNS = 150, 168  # Each fills one block and part of another.
# Rows and columns. The first needs more than the 48 KB of shared memory that a kernel gets by default, and the
# second has more tiles than any GPU has warps for, so its blocks take a second round.
_LARGE_PRODUCTS = ((2048, 8192), (81920, 64))
_ORACLE = TorchBackend(torch.device("cpu"), torch.float64)


def checked_backend(device: torch.device) -> CudaBackend:
    """Returns a CUDA back end that has passed the self-test, or raises Unavailable if the CUDA kernels fail it.

    If only Triton fails, the back end warns and does without it.
    Call it before anything is put on the GPU: in exclusive compute mode a child needs it to itself.
    """
    if failure := step_failure(device):
        raise Unavailable(failure)
    failure = gemm_failure(device)
    backend = CudaBackend(device)
    if failure:
        backend.give_up_gemm(failure)
    return backend


def step_failure(device: torch.device) -> str | None:
    """None if the CUDA kernels work on this GPU, else the cause in one line."""
    try:
        binary = Path(str(load_extension("_cuda").__file__))
    except Unavailable as error:
        return str(error)
    return _check_in_child("step", device, remembered_sha256(binary))


def gemm_failure(device: torch.device) -> str | None:
    """None if the Triton GEMM works on this GPU, else the cause in one line."""
    try:
        version = importlib.import_module("triton").__version__
    except ImportError as error:
        return f"Triton cannot be imported ({one_line(error)})"
    return _check_in_child("gemm", device, version, remembered_sha256(Path(__file__).with_name("triton_gemm.py")))


def _check_in_child(check: str, device: torch.device, *build: str) -> str | None:
    setup = [check, *build, torch.cuda.get_device_name(device), torch.__version__, driver_version()]
    index = torch.cuda.current_device() if device.index is None else device.index
    return remembered_failure(setup, [sys.executable, "-P", "-m", __name__, check, f"cuda:{index}"])


def driver_version() -> str:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return str(pynvml.nvmlSystemGetDriverVersion())
        finally:
            pynvml.nvmlShutdown()
    return "unknown"


def remembered_failure(setup: Sequence[str], command: Sequence[str], timeout_s: float = TIMEOUT_S) -> str | None:
    """Runs `command` and returns why it failed, or None. The answer is cached on disk for each `setup`.

    Processes that start at the same time each run it.
    """
    path = cache_folder() / "self-test" / f"{hashlib.sha256(json.dumps(setup).encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        known = json.loads(path.read_text())["failure"]
        if known is None:
            return None
        if time.time() - path.stat().st_mtime < FAILURE_KEPT_S:
            return f"{known} (delete {path} to check again)"

    failure = _run_child(command, timeout_s)
    if failure is None or "out of memory" not in failure:  # Running out of memory says nothing about the kernels.
        with contextlib.suppress(OSError):  # A read-only cache only costs time, and a locked one is being written.
            path.parent.mkdir(parents=True, exist_ok=True)
            with locked_folder(path.parent):
                write_atomically(path, json.dumps({"setup": setup, "failure": failure}).encode())
    return failure


def _run_child(command: Sequence[str], timeout_s: float) -> str | None:
    # The child must import the same copy of this package.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        child = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s, check=False
        )
    except subprocess.TimeoutExpired:
        return f"the self-test did not finish in {timeout_s:g} s"
    except OSError as error:
        return f"the self-test could not start: {one_line(error)}"
    if child.returncode == 0:
        return None
    if child.returncode < 0:
        return f"the self-test crashed with signal {-child.returncode}"
    lines = child.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {child.returncode}"]
    return f"the self-test failed: {lines[-1][:300]}"


def step_mismatch(backend: Backend, *, graph: bool = True) -> str | None:
    """Replays the step on `backend` and as torch ops on the CPU, and names the results that differ."""
    for count in (1, 2):  # A GEMV quantizes a single row itself, and leaves several to a launch of their own.
        results, references = (_Step(each, count).replay(graph) for each in (backend, _ORACLE))
        if wrong := [name for name, expected in references.items() if not _agrees(results[name], expected)]:
            return f"the {' and '.join(wrong)} of {count} row(s) differ from torch's"
    return None


def gemm_mismatch(backend: CudaBackend) -> str | None:
    """Multiplies many rows by each quantized format. The sums are exact, so the tolerance is float32's."""
    for format in (Format.CODEBOOK4, Format.CODEBOOK5, Format.INT8, Format.INT8_GROUPS):
        for gated in (False, True):
            result, expected = (_Inputs(each).many_rows(format, gated) for each in (backend, _ORACLE))
            backend.launch_gemm(result)
            expected.reference()
            if not torch.allclose(result.out.cpu(), expected.out, rtol=1e-4, atol=1e-4):
                return f"Triton's product with {format.name} weights differs from torch's"
    return None


def _agrees(result: Tensor, expected: Tensor) -> bool:
    if expected.is_floating_point():
        return bool((result - expected).norm() < TOLERANCE * expected.norm())
    return torch.equal(result, expected)


class _Inputs:
    """Makes random inputs that are the same for every back end."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.device, self.generator = backend, backend.device, torch.Generator().manual_seed(0)

    def matrix(self, format: Format, rows: int, columns: int) -> Matrix:
        """A random matrix whose rows have a norm near one half."""
        levels = torch.randint(-127, 128, (rows, columns), dtype=torch.int8, generator=self.generator)
        scales = torch.full((rows, columns // GROUP_COLUMNS), columns**-0.5 / 150)
        match format:
            case Format.CODEBOOK4 | Format.CODEBOOK5:
                bits = 5 if format is Format.CODEBOOK5 else 4
                codes = levels.view(torch.uint8)[:, : columns * bits // 8]  # Any bytes are valid codes.
                weight = Weight(codes, columns, torch.full((rows,), 0.4), Codebook.solve(columns, bits))
            case Format.INT8:
                weight = Weight(levels, columns, scales[:, 0])
            case Format.INT8_GROUPS:
                weight = Weight(levels, columns, scales.bfloat16())
            case Format.BF16:
                weight = Weight.dense((levels * scales[:, :1]).bfloat16())
        return self.backend.matrix(weight)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device)

    def many_rows(self, format: Format, gated: bool) -> Matmul:
        values, scales = absmax_int8(torch.randn(_GEMM_ROWS, _WIDTH, generator=self.generator))
        x = Activations(values.to(self.device), scales.to(self.device), _WIDTH)
        weight, out = self.matrix(format, _GEMM_COLUMNS * (1 + gated), _WIDTH), self.normal(_GEMM_ROWS, _GEMM_COLUMNS)
        if gated:
            return Matmul(x, weight, out, activation=Activation.SILU, gated=True)
        return Matmul(x, weight, out, combine=Combine.ADD)


class _Step(_Inputs):
    """A small decode step that uses every op, weight format and cache type."""

    def __init__(self, backend: Backend, count: int) -> None:
        super().__init__(backend)
        self.count = count
        rows, samplers = ROW.zeros(count), SAMPLER.zeros(count)
        rows["position"], rows["active"] = _POSITIONS[:count], 1
        rows["sequence"] = rows["sampler"] = range(count)
        samplers["temperature"], samplers["top_p"], samplers["repetition_penalty"] = 0.8, 0.9, 1.2
        samplers["allowed_end"], samplers["end_ids"], samplers["max_tokens"] = _VOCABULARY, -1, 99
        samplers["top_k"], samplers["status"] = (4, 0)[:count], Status.RUNNING
        samplers["masked"], samplers["bias_count"], samplers["frequency_penalty"] = (0, 1)[:count], 9, 0.5
        self.rows, self.residual = ROW.tensor(rows).to(self.device), self.normal(count, _WIDTH)
        # The sampler draws from a table of its own, so that no rounding in the layers can change a token.
        history = torch.zeros(count, _STEPS, dtype=torch.int32, device=self.device)
        logits = 3 * self.normal(count, _VOCABULARY)
        masks = self.normal(count, mask_words(_VOCABULARY)).view(torch.int32)
        bias_ids = torch.arange(MAX_BIASES, dtype=torch.int32, device=self.device).repeat(count, 1)
        optional = masks, bias_ids, 5 * self.normal(count, MAX_BIASES)
        self.scoring = Scoring(logits, self.rows, SAMPLER.tensor(samplers).to(self.device), history, 0, *optional)
        self.logits = self.normal(count, _VOCABULARY)
        self.products = [self.normal(count, rows) for rows, _ in _LARGE_PRODUCTS if count == 1]
        self.gated = self.normal(count, _WIDTH)
        self.wanted = torch.zeros(count, self.scoring.tiles, dtype=torch.uint8, device=self.device)

    def replay(self, graph: bool) -> dict[str, Tensor]:
        ops = list(self.ops())
        state = (self.rows, self.scoring.samplers, self.scoring.history, self.states)
        replay = record_replay(self.backend, ops, graph=graph, state=state)
        for _ in range(_STEPS):
            replay.run()
        results = {
            "chosen tiles": self.wanted,
            "drawn tokens": self.scoring.history,
            "positions": self.rows,
            "hidden states": self.residual,
            "recurrent outputs": self.gated,
            "logits": self.logits * self.wanted.repeat_interleave(TILE_ROWS, dim=1),
        }
        results |= {f"products of {product.shape[1]} rows": product for product in self.products}
        return {name: tensor.cpu() for name, tensor in results.items()}

    def ops(self) -> Iterator[Op]:
        table, head = self.matrix(Format.INT8, _VOCABULARY, _WIDTH), self.prepare(self.residual, torch.int8)
        yield Embed(self.rows, table, head.mixing, self.residual)
        yield Normalize(self.residual, Norm.RMS, 1e-6, self.normal(_WIDTH), None, self.residual)
        yield from self.layer(Format.CODEBOOK4, torch.int8, 1, AttentionLayout.ORDERED)
        yield Normalize(self.normal(self.count, _WIDTH), Norm.RMS, 1e-6, self.normal(_WIDTH), None, self.residual, True)
        yield from self.layer(Format.INT8_GROUPS, torch.bfloat16, 2, AttentionLayout.ORDERED)
        yield from self.layer(Format.CODEBOOK5, torch.int8, 2, AttentionLayout.ORDERED)
        yield from self.layer(Format.BF16, torch.int8, 2, AttentionLayout.SUBWARP)
        yield from self.experts()
        yield from self.recurrence()
        for out, (rows, columns) in zip(self.products, _LARGE_PRODUCTS, strict=False):
            yield (quant := self.prepare(self.normal(1, columns), torch.int8))
            yield Matmul(quant.out, self.matrix(Format.CODEBOOK4, rows, columns), out)
        yield head
        yield Candidates(self.scoring, head.out, torch.zeros(_WIDTH, device=self.device), self.wanted, 16)
        yield Matmul(head.out, table, self.logits, wanted_tiles=self.wanted)
        yield Draw(self.scoring, drawn := self.rows.new_zeros(self.count), self.wanted)
        yield Commit(self.scoring, drawn)

    def layer(self, format: Format, cache_type: torch.dtype, heads: int, layout: AttentionLayout) -> Iterator[Op]:
        capacity, dtype = max(_POSITIONS) + _STEPS, torch.float32 if format is Format.BF16 else torch.int8
        pages = self.count * count_pages(capacity)
        table = torch.arange(pages, dtype=torch.int32, device=self.device).flip(0).view(self.count, -1)
        keys, values = self.normal(2, pages, heads, PAGE_POSITIONS, _HEAD_SIZE)
        cache = Cache(keys.bfloat16(), values.bfloat16(), None, None, table)
        if cache_type == torch.int8:
            (keys, key_scales), (values, value_scales) = absmax_int8(keys), absmax_int8(values)
            cache = Cache(keys, values, key_scales, value_scales, table)
        angles = self.normal(capacity, _HEAD_SIZE // 2)
        rope = Rope(torch.cat([angles.cos(), angles.sin()], dim=1))
        qkv = self.normal(self.count, _WIDTH + 2 * heads * _HEAD_SIZE)
        queries, attended, inner = self.normal(3, self.count, _WIDTH)

        def project(x: Tensor, out: Tensor, gated: bool = False) -> list[Op]:
            quant, weight = self.prepare(x, dtype), self.matrix(format, out.shape[1] * (1 + gated), _WIDTH)
            activation = Activation.SILU if gated else Activation.NONE
            combine = Combine.ADD if out is self.residual else Combine.STORE
            return [quant, Matmul(quant.out, weight, out, activation=activation, gated=gated, combine=combine)]

        yield from project(self.residual, qkv)
        yield KvAppend(self.rows, qkv, rope, cache, queries)
        yield Attention(self.rows, queries, cache, rope, _HEAD_SIZE**-0.5, attended, layout=layout)
        yield from project(attended, self.residual)
        yield from project(self.residual, inner, gated=True)
        yield from project(inner, self.residual)

    def experts(self) -> Iterator[Op]:
        """The router has logits of its own, so that no rounding can change a choice."""
        routing, results = Routing.empty(self.count, 2, 4, self.device), self.normal(2 * self.count, _WIDTH)
        yield Route(self.normal(self.count, 4), True, self.normal(4), routing)
        yield (quant := self.prepare(self.residual, torch.int8))
        yield ExpertMatmul(quant.out, self.matrix(Format.CODEBOOK4, 4 * _WIDTH, _WIDTH), routing, results)
        yield Blend(results, routing, self.residual, accumulate=True)

    def recurrence(self) -> Iterator[Op]:
        heads, sizes = _WIDTH // _HEAD_SIZE, ((CONVOLUTION_TAPS - 1) * _WIDTH, _WIDTH * _HEAD_SIZE)
        self.states = self.normal(STATE_ROWS, sum(sizes))
        earlier, matrices = (States(self.rows, table, is_prompt=False) for table in self.states.split(sizes, dim=1))
        (x, read), (steps, strengths) = self.normal(2, self.count, _WIDTH), self.normal(2, self.count, heads)
        yield Convolve(earlier, self.residual, self.normal(CONVOLUTION_TAPS, _WIDTH), self.normal(_WIDTH), x)
        step_bias, rates, skips = self.normal(3, heads).abs()
        yield Recur(matrices, x, x, x, steps, strengths, step_bias, rates, skips, _HEAD_SIZE, read)
        yield Gate(read, x, False, self.gated)

    def prepare(self, x: Tensor, dtype: torch.dtype) -> RmsQuant:
        """An RmsQuant of x. A row wider than the model counts as permuted already, like a down projection's input."""
        width = x.shape[1]
        mixing = Mixing.of(Rotation.draw(width), torch.ones(width), None, self.device)
        mixing = mixing.for_permuted_input() if width > _WIDTH else mixing
        return RmsQuant(x, Norm.RMS, 1e-6, mixing, Activations.empty(self.count, width, dtype, self.device))


if __name__ == "__main__":
    try:
        with torch.cuda.device(gpu := torch.device(sys.argv[2])):
            sys.exit((gemm_mismatch if sys.argv[1] == "gemm" else step_mismatch)(CudaBackend(gpu)))
    except Exception as error:  # noqa: BLE001
        # The parent reports only the last line, which is the least useful one in CUDA's and Triton's messages.
        sys.exit(one_line(error))
