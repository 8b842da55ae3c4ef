"""What the acoustic stage knows of a song: the keys and values that its tokens leave in each layer."""

from collections.abc import Sequence

from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.kernels.attention import AttentionLayout
from orbitquant.runtime.engine.forward import Forward
from orbitquant.runtime.network.layer import PromptSpan
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.song.protocol import CODES, CONTEXT, MUSIC_END

Conditioning = list[tuple[Tensor, Tensor]]  # For each layer, keys and values [heads, tokens, head_size].


def chunks(prefix_tokens: int, frames: int, context: int = CONTEXT) -> list[slice]:
    """The runs of frames that are solved apart. A frame takes two positions: its code's and its latent's."""
    size = (context - prefix_tokens - 3) // 2
    if size < 1:
        raise InputError(f"style, lyrics and score take {prefix_tokens} of {context} tokens, too many. Shorten them.")
    return [slice(begin, min(begin + size, frames)) for begin in range(0, frames, size)]


def chunk_tokens(prefix: Sequence[int], codes: Sequence[int]) -> list[int]:
    return [*prefix, *(CODES[code] for code in codes), MUSIC_END]


def condition(network: Network, tokens: Sequence[int], *, at_once: bool = False) -> Conditioning:
    """Unquantized, whatever cache the decoder used. `at_once` spends memory on fewer, larger launches."""
    forward = Forward(network, 1, len(tokens), network.backend.dtype, AttentionLayout.ORDERED)
    forward.prefill(tokens, PromptSpan(0, 0), chunk=len(tokens) if at_once else None)
    return _take_caches(forward, len(tokens))


def condition_from_cache(forward: Forward, tokens: Sequence[int], cached: int) -> Conditioning:
    """Uses up a finished decoder's cache, whose first slot holds the first `cached` tokens."""
    if len(tokens) > forward.capacity:
        forward.grow_to_hold(len(tokens), len(tokens))
    forward.prefill(tokens[cached:], PromptSpan(0, cached))
    return _take_caches(forward, len(tokens))


def _take_caches(forward: Forward, length: int) -> Conditioning:
    """A layer at a time, so that spare positions and the guidance row are freed as the copy grows."""
    kept = []
    while forward.caches:
        cache = forward.caches.pop(0)
        kept.append((cache.keys[0, :, :length].clone(), cache.values[0, :, :length].clone()))
    return kept
