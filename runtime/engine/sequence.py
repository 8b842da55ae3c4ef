"""One run of tokens in the cache."""

import hashlib
from concurrent.futures import Future

from torch import Tensor

from orbitquant.kernels.cache import PAGE_POSITIONS
from orbitquant.runtime.engine.pages import PagePool
from orbitquant.runtime.engine.prefix_index import PageKey
from orbitquant.runtime.engine.prompt import Prompt

_REPLY_OPENING = 8  # Tokens. A chat template may write a prompt's last few otherwise once the reply is history.


class PagedSequence:
    """A prompt and its continuation, with the pages that cache them. A request has one, and a guided request two.

    `length` counts the positions that are cached, or that steps in flight will cache. Only this class writes it.
    Between steps it is one less than the number of `tokens`, since the latest token is the next step's input.
    """

    def __init__(self, index: int, prompt: Prompt, new_positions: int, rope_switch: int | None) -> None:
        """`rope_switch` is the length beyond which LongRoPE uses its long table, if the model has one."""
        self.index = index  # Its entry in the page and state tables, which is not its row in a step.
        self.prompt = prompt
        self.tokens = list(prompt.ids)  # As far as the host knows them.
        self.final_length = len(prompt) + new_positions  # The most positions that it will cache.
        self.rope_switch = rope_switch
        self.branch_points = _branch_points(prompt)
        self.rotary_lag = prompt.rotary_lag
        self._span_keys = prompt.span_keys()
        self.embeddings: dict[bytes, Future[Tensor]] = {}  # Of the images in its next prefill chunk, by digest.
        self.borrowed_memory: Future[None] | None = None  # The tower's, while that keeps its next chunk waiting.

        # The PageAllocator writes these three.
        self.pages: dict[PagePool, dict[int, int]] = {}  # In each pool, from its own page numbers to the pool's pages.
        self.capacity = 0  # The positions that its pages have room for.
        self.claimed_length = self.final_length  # The length that the banker's check plans for. It may be renewed.

        self.chunk_limit = self.final_length  # The most tokens of a prefill chunk. It falls when memory runs out.
        self.may_rechunk = False  # Whether its prefill may be cut into other chunks than were planned.
        self.is_within_chunk = False  # Its prefill has paused between two layers, and holds a workspace.
        self.restart()

    def restart(self) -> None:
        """Marks nothing as cached, and chooses the RoPE table for its present tokens. It must hold no pages."""
        self.length = 0
        self.uses_long_rope = self._needs_long_rope(len(self.tokens))
        # Whether its recurrent state is known to be the one after all its tokens but the last.
        self.has_final_state = False
        # What every one of its positions depends on, apart from the tokens.
        self.root_digest = hashlib.sha256(bytes([self.uses_long_rope]) + self.prompt.partition).digest()
        self._digests_before_pages = [self.root_digest]

    @property
    def has_its_embeddings(self) -> bool:
        """Whether the tower has done the images of its next prefill chunk."""
        return all(embeddings.done() for embeddings in self.embeddings.values())

    def advance(self, count: int) -> None:
        """Counts so many further positions as cached."""
        self.length += count

    def rewind_to(self, length: int) -> None:
        """Counts no more than so many positions as cached. Later steps overwrite the others."""
        self.length = min(self.length, length)

    def switches_rope_at(self, length: int) -> bool:
        """Whether it needs LongRoPE's other table at this length, so that all its keys must be computed again."""
        return self._needs_long_rope(length) != self.uses_long_rope

    def token_keys(self, begin: int, end: int) -> tuple[int, ...]:
        """The tokens between two positions as the cache tells them apart: by their ids, and a span's by its content."""
        ids = self.tokens[begin:end]
        if not self._span_keys:
            return tuple(ids)
        return tuple(self._span_keys.get(position, token) for position, token in enumerate(ids, begin))

    def page_key(self, number: int, length: int) -> PageKey:
        """The key of its page with this number, if that page holds only the tokens before position `length`."""
        digests = self._digests_before_pages
        while len(digests) <= number:
            digests.append(self.page_key(len(digests) - 1, length).digest())
        begin = number * PAGE_POSITIONS
        return PageKey(digests[number], self.token_keys(begin, min(begin + PAGE_POSITIONS, length)))

    def _needs_long_rope(self, length: int) -> bool:
        return self.rope_switch is not None and length > self.rope_switch


def _branch_points(prompt: Prompt) -> list[int]:
    """The lengths at which later prompts are expected to part from this one, in order. The last is before the reply."""
    # Another question about an image parts where that ends. From any earlier point, the tower would have to run again.
    after_last_image = min(prompt.spans[-1].end, len(prompt) - 1) if prompt.spans else 0
    before_reply = max(len(prompt) - 1 - _REPLY_OPENING, after_last_image)
    points = {min(point, before_reply) for point in prompt.branch_points} | {after_last_image, before_reply}
    return sorted(point for point in points if point > 0)
