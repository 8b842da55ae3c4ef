"""One layer's attention alone, beside PyTorch's: a step of several rows, and a prompt's last chunk.

Steps cycle through more bytes than any cache holds, and their bytes count once however many rows read them.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import harness, models
from benchmarks.kernels import Bench, Entry
from orbitquant.kernels.attention import Attention, AttentionSchedule, PromptAttention
from orbitquant.kernels.cache import PAGE_POSITIONS, Cache, count_pages
from orbitquant.kernels.kv_append import Rope
from orbitquant.kernels.op import TorchCall
from orbitquant.runtime.engine.sizes import PREFILL_CHUNKS
from orbitquant.runtime.families.layer_specs import AttentionSpec
from orbitquant.runtime.network.mixers import PromptSpan


class AttentionBench:
    """Races the attention kernels over caches of one length."""

    def __init__(self, bench: Bench, positions: int) -> None:
        self._bench = bench
        self._positions = positions
        mixers = (layer.mixer for layer in bench.architecture.layers)
        self._spec = next(mixer for mixer in mixers if isinstance(mixer, AttentionSpec))
        self._int8_caches = self._caches(torch.int8)
        self._bf16_caches = self._caches(torch.bfloat16)

    def step(self, rows: int) -> Iterator[harness.Row]:
        """Times a step whose rows are one sequence's: a token and its drafts."""
        int8 = self._int8_caches
        bf16 = self._bf16_caches
        op = Attention(*self._arguments(rows, int8[0]))
        entries = {"INT8": self._entry(op, int8)}
        if self._bench.device.type == "cuda":
            entries["INT8, subwarp"] = self._entry(replace(op, layout=AttentionSchedule.SUBWARP), int8)
        entries["BF16"] = self._entry(op, bf16)
        queries = op.queries.view(1, rows, self._spec.heads, -1).transpose(1, 2).bfloat16()
        attend = partial(scaled_dot_product_attention, queries, enable_gqa=True)
        calls = [[TorchCall(partial(attend, *cache.gather(slice(1), 0, self._positions)))] for cache in bf16]
        entries["torch BF16 SDPA"] = Entry(calls, entries["BF16"].bytes_per_call)
        yield from self._bench.race({"positions": self._positions, "rows": rows}, entries)

    def prompt(self) -> Iterator[harness.Row]:
        rows = min(PREFILL_CHUNKS[self._bench.device.type], self._positions)
        arguments = self._arguments(rows, self._int8_caches[0])
        op = PromptAttention(*arguments, sequence=0, first_position=self._positions - rows, rope_offset=0)
        by_torch = TorchCall(replace(op, cache=self._bf16_caches[0]).attend_by_sdpa)
        entries = {"INT8": Entry([[op]]), "torch SDPA, BF16 cache": Entry([[by_torch]])}
        yield from self._bench.race({"positions": self._positions, "rows": rows}, entries)

    def _caches(self, dtype: torch.dtype) -> list[Cache]:
        pages = count_pages(self._positions)
        keys, values = self._bench.normal(2, pages, self._spec.kv_heads, PAGE_POSITIONS, self._spec.head_size)
        cache = Cache.holding(keys, values, dtype)
        table = torch.arange(pages, dtype=torch.int32, device=self._bench.device)[None]
        parts = cache.keys, cache.values, cache.key_scales, cache.value_scales
        copies = self._bench.copies(self._bytes(cache))
        return [Cache(*(None if part is None else part.clone() for part in parts), table) for _ in copies]

    def _bytes(self, cache: Cache) -> int:
        return self._positions * sum(tensor[0, :, 0].nbytes for tensor in cache.tensors())

    def _arguments(self, count: int, cache: Cache) -> tuple:
        spec = self._spec
        bench = self._bench
        rows = PromptSpan(0, self._positions - count).rows([0] * count).to(bench.device)
        queries, out = bench.normal(2, count, spec.heads * spec.head_size)
        return rows, queries, cache, Rope(bench.normal(1, 0)), spec.scale, out

    def _entry(self, op: Attention, caches: list[Cache]) -> Entry:
        return Entry([[replace(op, cache=cache)] for cache in caches], self._bytes(caches[0]))


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default="qwen3-8b-part", choices=models.SHAPES, help="whose shapes to use")
    flags.add_argument("--positions", type=int, nargs="+", default=[32000], help="in the cache")
    flags.add_argument("--rows", type=int, nargs="+", default=[1, 4, 8], help="of a step")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    bench = Bench(backend, arguments.model, arguments.runs, arguments.sweep_mb)
    steps = []
    prompts = []
    for positions in arguments.positions:
        attention = AttentionBench(bench, positions)
        steps += [result for rows in arguments.rows for result in attention.step(rows)]
        prompts += attention.prompt()
    report.table("Step", steps)
    report.table("Prompt", prompts)
    report.finish()


if __name__ == "__main__":
    main()
