"""The public face of a loaded model."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from orbitquant.errors import InputError, NumericalError
from orbitquant.kernels.op import MAX_DECODE_ROWS
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.request import check_integer, draw_key, seeded_generator
from orbitquant.runtime.engine.teacher_forcing import forced_logits
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.song.song import Song
from orbitquant.runtime.song.source import refuse_songs
from orbitquant.runtime.store.placed_model import PlacedModel
from orbitquant.runtime.store.placement import torch_threads
from orbitquant.runtime.text.prompts import Prompt, Prompter, Settings, is_chat
from orbitquant.runtime.text.reply import Reply, Result
from orbitquant.runtime.text.tokenizer import Detokenizer, StopFilter


class Stream(Iterator[str]):
    """Pieces of text as they are generated. `result` is set after the last; `close` gives up early."""

    def __init__(self, pieces: Generator[str, None, Result]) -> None:
        self._pieces = pieces
        self.result: Result | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.result = self.result or end.value
            raise StopIteration from None

    def close(self) -> None:
        self._pieces.close()

    def finish(self) -> Result:
        for _ in self:
            pass
        assert self.result is not None
        return self.result


class Model:
    """Holds weights and no state: each request has a decoder of its own."""

    def __init__(self, placed: PlacedModel) -> None:
        self.placed = placed
        self.prompter = Prompter(placed.folder)
        self.load_s = 0.0

    @property
    def network(self) -> Network:
        return self._network

    @cached_property
    def _network(self) -> Network:
        """On first use, since a song model holds its own only as long as its profile allows."""
        return self.placed.network()

    def generate(self, prompt: Prompt, **settings: Any) -> Result:
        """Continue a string or a list of ids, or answer a list of messages. `Settings` lists the keywords."""
        return self.stream(prompt, **settings).finish()

    def stream(self, prompt: Prompt, **settings: Any) -> Stream:
        """Like `generate`, piece by piece. A bad request is refused here, not on the first piece."""
        return self.start(prompt, Settings(**settings))

    def generate_song(self, **request_keys: Any) -> Song:
        """Only a song model has one to give: see SongModel."""
        refuse_songs(self.placed.name)

    def logits(self, ids: Sequence[int] | Tensor, *, prefill: int = 1) -> Tensor:
        """float32 [len(ids), vocabulary], teacher-forced: `prefill` ids at once, the rest by decode steps."""
        tokens = self.prompter.encode(ids, self.network.max_length, "ids")
        check_integer("prefill", prefill, 1, len(tokens))
        with self._threads():
            return forced_logits(self.network, self.placed.decoding, tokens, prefill)

    def start(self, prompt: Prompt, settings: Settings) -> Stream:
        reply, generator = self.begin_reply(prompt, settings)
        options = replace(self.placed.decoding, capture_sampling=settings.capture_sampling)
        return Stream(self.run(reply, Decoder.for_request(self.network, options, reply.request, generator)))

    def begin_reply(self, prompt: Prompt, settings: Settings) -> tuple[Reply, torch.Generator | None]:
        """Check a request and settle its randomness. The generator is returned if it is to make every draw."""
        request = self.prompter.request(prompt, settings, self.network.max_length)
        by_torch, device = settings.draw == "torch", self.network.backend.device
        generator, seed = settings.generator, None
        if generator is None:
            generator, seed = seeded_generator(settings.seed, device if by_torch else torch.device("cpu"))
        if not by_torch:
            request = replace(request, key=draw_key(generator))
        elif generator.device.type != device.type:
            raise InputError(
                f"draw='torch' needs a generator on {device}, not {generator.device}. Pass a seed instead."
            )

        tokenizer = self.prompter.tokenizer
        detokenizer = Detokenizer(tokenizer, () if is_chat(prompt) else request.prompt) if tokenizer else None
        return Reply(request, seed, detokenizer, StopFilter(settings.stop)), generator if by_torch else None

    def run(self, reply: Reply, decoder: Decoder, *, reuse_cache: bool = False) -> Generator[str, None, Result]:
        with self._threads(), contextlib.closing(decoder.generate(reply.request, reuse_cache=reuse_cache)) as tokens:
            for token in tokens:
                if piece := reply.push(token):
                    yield piece
                if reply.met_stop_string:
                    break
        if piece := reply.finish():
            yield piece
        return self.result(reply, decoder)

    def result(self, reply: Reply, decoder: Decoder) -> Result:
        return Result(
            text=reply.text,
            token_ids=reply.token_ids,
            prompt_tokens=len(reply.request.prompt),
            finish_reason=reply.finish_reason,
            seed=reply.seed,
            backend=self.network.backend.name,
            fallbacks=self.placed.fallbacks,
            launches_in_graph=decoder.launches_in_graph,
            timing=reply.timing(self.load_s),
        )

    def warm_up(self) -> None:
        """Start the threads, or load and compile a GPU's kernels, those for many rows too."""
        rows = 2 * MAX_DECODE_ROWS if self.network.backend.device.type == "cuda" else 1
        prompt = [0] * min(rows, self.network.max_length - 1)
        with contextlib.suppress(NumericalError):  # A real request will report it.
            self.generate(prompt, max_new_tokens=2, temperature=0, ignore_eos=True)

    def _threads(self) -> contextlib.AbstractContextManager[None]:
        on_torch = self.network.backend.name == "torch"
        return torch_threads(self.placed.options.threads) if on_torch else contextlib.nullcontext()
