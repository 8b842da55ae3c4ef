"""Each kernel alone beside torch's nearest one. Products cycle through more bytes than any cache holds."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from benchmarks import harness, models
from orbitquant.kernels.backend import Backend
from orbitquant.kernels.commit import Commit
from orbitquant.kernels.draw import Draw
from orbitquant.kernels.graph import record_replay
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.op import ROW, Op, TorchCall
from orbitquant.kernels.rms_quant import Activations, Mixing, Norm, Normalize, RmsQuant
from orbitquant.kernels.scoring import SAMPLER, Scoring
from orbitquant.method.rotation import Rotation
from orbitquant.method.trellis import TRELLISES
from orbitquant.method.weights import Weight
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.engine.samplers import sampler_record
from orbitquant.runtime.families import describe
from orbitquant.runtime.support.options import Sampling

_SMALL_OP_CALLS = 64
_SETTLE_S = 0.05  # The last contender's threads go on spinning for a while.
_MOST_COPIES = 256
_LARGEST_INT4_GROUP = 128


@dataclass(frozen=True)
class Entry:
    """One contender's calls of a kernel."""

    calls: Sequence[Sequence[Op]]  # Recorded as one graph, so that Python's share is small.
    bytes_per_call: int = 0


class Bench:
    """Races kernels in the shapes of one model."""

    def __init__(self, backend: Backend, shape: str, runs: int, sweep_mb: int) -> None:
        self.backend = backend
        self.device = backend.device
        self.runs = runs
        self.architecture = describe(models.SHAPES[shape])
        self._probe = harness.bandwidth_probe(backend, sweep_mb)
        self._sweep_bytes = sweep_mb << 20

    def race(self, labels: harness.Row, entries: dict[str, Entry]) -> Iterator[harness.Row]:
        def contender(entry: Entry) -> Callable[[], harness.Figures]:
            replay = record_replay(self.backend, [op for call in entry.calls for op in call], graph=True)

            def turn() -> harness.Figures:
                time.sleep(_SETTLE_S)
                replay.run()
                return {"us": 1e6 * harness.seconds(replay.run, self.device) / len(entry.calls)}

            return turn

        field = {name: contender(entry) for name, entry in entries.items()}
        results = harness.interleaved(field | {"reading": self._probe}, self.runs)
        for name, entry in entries.items():
            rate = entry.bytes_per_call / results[name]["us"] / 1e3
            share = {"GB/s": rate, "share of bandwidth": rate / results["reading"]["GB/s"]} if rate else {}
            yield {**labels, "kernel": name, **results[name], **share}

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)

    def gemv(self) -> Iterator[harness.Row]:
        """Times the product with the gate and up matrices together."""
        up = self.architecture.layers[0].mlp.up
        outputs = 2 * up.outputs
        width = up.inputs
        codes = torch.randint(256, (outputs, width // 2), dtype=torch.uint8)
        dense = self.normal(outputs, width).bfloat16()
        weight = Weight(codes, width, torch.ones(outputs), TRELLISES[4])
        packed = [self.backend.matrix(weight) for _ in self.copies(codes.nbytes)]
        denses = [dense.clone() for _ in self.copies(dense.nbytes)]
        group = math.gcd(width, _LARGEST_INT4_GROUP)
        int4s = [self._int4(codes, group) for _ in packed]
        int4_bytes = codes.nbytes + 4 * outputs * width // group  # A group has a scale and a zero, in BF16.
        for rows in (1, 2, 4, 8):
            x = self.normal(rows, width)
            out = self.normal(rows, outputs)
            quantize = self._quantize(x, Norm.NONE)
            quantize.reference()
            narrow = x.bfloat16()
            entries = {
                "codebook GEMV": Entry([[Matmul(quantize.out, matrix, out)] for matrix in packed], packed[0].nbytes),
                "torch BF16": Entry([[TorchCall(partial(linear, narrow, matrix))] for matrix in denses], dense.nbytes),
                "torch INT4": Entry([[TorchCall(partial(product, narrow))] for product in int4s], int4_bytes),
            }
            yield from self.race({"rows": rows}, entries)

    def _int4(self, codes: Tensor, group: int) -> Callable[[Tensor], Tensor]:
        scales_and_zeros = self.normal(2 * codes.shape[1] // group, len(codes), 2).bfloat16()
        aten = torch.ops.aten
        if self.device.type == "cuda":
            product = aten._weight_int4pack_mm
            packed = aten._convert_weight_to_int4pack(codes.to(self.device), group // 16)  # In tiles of 16 columns.
        else:
            product = aten._weight_int4pack_mm_for_cpu
            packed = codes.clone()  # Any bytes are packed codes.
        return lambda x: product(x, packed, group, scales_and_zeros)

    def _quantize(self, x: Tensor, norm: Norm) -> RmsQuant:
        rows, width = x.shape
        mixing = Mixing.of(Rotation.draw(width), torch.ones(width), None, self.device)
        return RmsQuant(x, norm, 1e-6, mixing, Activations.empty(rows, width, torch.int8, self.device))

    def rms_quant(self) -> Iterator[harness.Row]:
        """Times RMS-quant, fused and not. Its one row is in the cache, as in a real step."""
        x, normalized, gain = self.normal(3, 1, self.architecture.width)
        unfused = [Normalize(x, Norm.RMS, 1e-6, gain[0], None, normalized), self._quantize(normalized, Norm.NONE)]
        calls: dict[str, Sequence[Op]] = {"fused": [self._quantize(x, Norm.RMS)], "unfused": unfused}
        yield from self.race({}, {name: Entry([ops] * _SMALL_OP_CALLS) for name, ops in calls.items()})

    def sampler(self) -> Iterator[harness.Row]:
        """Times a draw with temperature 0.7, top-k 40 and top-p 0.95."""
        sampling = Sampling(**Sampling().sampling_values())
        logits = 3 * self.normal(1, self.architecture.vocabulary)
        samplers = SAMPLER.tensor(sampler_record(Request([0], sampling, 2**30, range(logits.shape[1])))).to(self.device)
        rows = ROW.tensor(ROW.zeros(1)).to(self.device)
        scoring = Scoring(logits, rows, samplers, torch.zeros(1, 64, dtype=torch.int32, device=self.device))

        def by_torch() -> Tensor:
            scores, ids = logits[0].topk(sampling.top_k)
            chances = (scores / sampling.temperature).softmax(0)
            chances *= chances.cumsum(0) - chances <= sampling.top_p
            return ids.gather(0, (chances / torch.empty_like(chances).exponential_()).argmax(0, keepdim=True))

        drawn = rows.new_zeros(1)
        calls = {"sample": [Draw(scoring, drawn), Commit(scoring, drawn)], "torch top-k": [TorchCall(by_torch)]}
        yield from self.race({}, {name: Entry([ops] * _SMALL_OP_CALLS) for name, ops in calls.items()})

    def copies(self, size: int) -> range:
        """One number for each copy of so many bytes that it takes to outgrow the caches."""
        return range(min(_MOST_COPIES, -(-self._sweep_bytes // size)))


def main(argv: list[str] | None = None) -> None:
    kernels = {"gemv": Bench.gemv, "rms-quant": Bench.rms_quant, "sampler": Bench.sampler}
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default="llama-3.2-1b", choices=models.SHAPES, help="whose shapes to use")
    flags.add_argument("--only", nargs="+", default=list(kernels), choices=kernels, help="the kernels to time")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    bench = Bench(backend, arguments.model, arguments.runs, arguments.sweep_mb)
    for name in arguments.only:
        report.table(name, list(kernels[name](bench)))
    report.finish()


if __name__ == "__main__":
    main()
