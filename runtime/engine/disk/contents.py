"""Turns a pool's page or a recurrent state into bytes, and back."""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orbitquant.kernels.cache import PAGE_POSITIONS
from orbitquant.kernels.graph import HostCopy
from orbitquant.runtime.engine.disk.writer import ReadContents
from orbitquant.runtime.engine.pages import PagePool
from orbitquant.runtime.support.torch_state import plain_torch

_EXPONENT_BITS = 0x7F80  # In the upper 16 bits of a float32 or a bfloat16. All are set in NaN and infinity.


class _ByteMap(NamedTuple):
    """What the bytes of a pool's pages stand for."""

    positions: np.ndarray  # uint8: the position in the page that each byte belongs to.
    upper_halves: np.ndarray  # bool: whether each pair of bytes is the upper 16 bits of a floating-point number.


class PageBytes:
    """The bytes of one pool's pages: those of each of its layers' tensors in turn.

    Its copies run on one thread, since torch's others would go on spinning beside those of the kernels.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.shapes = [(tuple(tensor.shape[1:]), tensor.dtype) for tensor in self._tensors()]
        self._sizes = [tensor[0].nbytes for tensor in self._tensors()]

    def copy_out(self, page: int, tokens: int) -> ReadContents:
        """Starts copying a page that holds so many tokens, without waiting for a GPU. Any thread may read the copy."""
        if not self._pool.caches:  # The model has no attention, and the file keeps only the tokens.
            return partial(np.empty, 0, np.uint8)
        with plain_torch(threads=1):
            copy = HostCopy(torch.cat(self._byte_views(page)))
            return partial(_cleaned_page, copy, self._byte_map, tokens)

    def copy_in(self, page: int, contents: np.ndarray) -> None:
        """Fills a page with bytes that `copy_out` has given."""
        if not self._pool.caches:
            return
        with plain_torch(threads=1):
            joined = torch.from_numpy(contents).to(self._pool.table.device)
            for view, part in zip(self._byte_views(page), joined.split(self._sizes), strict=True):
                view.copy_(part)

    @cached_property
    def _byte_map(self) -> _ByteMap:
        positions = []
        upper_halves = []
        for cache in self._pool.caches.values():
            for tensor, element_positions in zip(cache.tensors(), cache.element_positions(), strict=True):
                positions.append(element_positions.numpy().astype(np.uint8).repeat(tensor.element_size()))
                is_upper_half = np.zeros(tensor[0].nbytes // 2, bool)
                if tensor.is_floating_point():
                    halves = tensor.element_size() // 2
                    is_upper_half[halves - 1 :: halves] = True
                upper_halves.append(is_upper_half)
        return _ByteMap(np.concatenate(positions), np.concatenate(upper_halves))

    def _tensors(self) -> list[Tensor]:
        """The pool's present tensors. They are not kept, since a resize replaces them."""
        return [tensor for cache in self._pool.caches.values() for tensor in cache.tensors()]

    def _byte_views(self, page: int) -> list[Tensor]:
        return [tensor[page].view(-1).view(torch.uint8) for tensor in self._tensors()]


def state_bytes(state: Tensor) -> np.ndarray | None:
    """The bytes of a float32 state on the CPU. None if it holds NaN or infinity."""
    numbers = state.numpy()
    if not np.isfinite(numbers).all():
        return None
    return numbers.view(np.uint8)


def state_of(contents: np.ndarray) -> Tensor:
    """Undoes `state_bytes`."""
    return torch.from_numpy(contents.view(np.float32))


def _cleaned_page(copy: HostCopy, byte_map: _ByteMap, tokens: int) -> np.ndarray | None:
    """A page's bytes, with zeros for what other requests have left behind its tokens. None if it is not finite."""
    contents = copy.read()
    if tokens < PAGE_POSITIONS:
        contents[byte_map.positions >= tokens] = 0
    exponents = contents.view(np.uint16)[byte_map.upper_halves] & _EXPONENT_BITS
    if np.any(exponents == _EXPONENT_BITS):
        return None
    return contents
