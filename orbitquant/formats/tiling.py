"""Converts a matrix's codes between rows, as `Weight` holds them, and a layout's tiles."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitquant.formats.layouts import TILE_COLUMNS, TILE_ROWS, Layout


def tile_words(bits: int, columns: int) -> int:
    """The number of int32 words in a tile of 16 rows."""
    return TILE_ROWS * padded_columns(columns) * bits // 32


def padded_columns(columns: int) -> int:
    """The width of a matrix once it is padded to whole tiles."""
    return columns + -columns % TILE_COLUMNS


def tile_codes(codes: Tensor, layout: Layout, bits: int, columns: int) -> Tensor:
    """The codes [N, ...] as int32 [tiles, ...], in the layout's order. It may be a strided view of `codes`."""
    width = padded_columns(columns)
    if bits >= 8:
        return layout.tile(pad_to_tiles(codes, width).view(torch.int32))
    nibble_bytes = (columns + 1) // 2
    nibbles = layout.tile(pad_to_tiles(codes[:, :nibble_bytes], width // 2).view(torch.int32))
    if bits == 4:
        return nibbles
    if bits == 3:
        return layout.squeeze(nibbles.flatten(1))
    flags = layout.tile(_spread_signs(pad_to_tiles(codes[:, nibble_bytes:], width // 8)))
    return layout.join_signs(nibbles.flatten(1), flags.flatten(1))


def untile_codes(tiles: Tensor, layout: Layout, bits: int, columns: int) -> Tensor:
    """Undoes `tile_codes` for int32 [tiles, words] of 3, 4, 5 or 8 bits. The rows that pad the last tile remain."""
    if bits == 8:
        return layout.untile(tiles).view(torch.int8)[:, :columns]
    nibble_bytes = (columns + 1) // 2
    if bits == 3:
        tiles = layout.unsqueeze(tiles)
    if bits <= 4:
        return layout.untile(tiles).view(torch.uint8)[:, :nibble_bytes]
    nibble_tiles, flag_tiles = layout.split_signs(tiles)
    nibbles = layout.untile(nibble_tiles).view(torch.uint8)[:, :nibble_bytes]
    signs = _gather_signs(layout.untile(flag_tiles))[:, : (columns + 7) // 8]
    return torch.cat([nibbles, signs], dim=1)


def pad_to_tiles(table: Tensor, columns: int) -> Tensor:
    """The table padded with zeros to `columns` and to whole tiles of rows, contiguous and 4-byte aligned."""
    padding = (0, columns - table.shape[1], 0, -len(table) % TILE_ROWS)
    if any(padding):
        return pad(table, padding).contiguous()
    if table.data_ptr() % 4:
        return table.clone(memory_format=torch.contiguous_format)
    return table.contiguous()


def _spread_signs(signs: Tensor) -> Tensor:
    """Spreads the bits of each byte over the nibbles of an int32."""
    words = signs.int()
    for shift, mask in ((12, 0x000F000F), (6, 0x03030303), (3, 0x11111111)):
        words = (words | words << shift) & mask
    return words


def _gather_signs(words: Tensor) -> Tensor:
    """Undoes `_spread_signs`."""
    for shift, mask in ((3, 0x03030303), (6, 0x000F000F), (12, 0x000000FF)):
        words = (words | words >> shift) & mask
    return words.to(torch.uint8)
