"""Random arguments for ops, drawn on the CPU so that every back end gets the same ones."""

from dataclasses import replace

import numpy as np
import torch

from orbitquant.kernels.cache import PAGE_POSITIONS, Cache, count_pages
from orbitquant.kernels.commit import Commit
from orbitquant.kernels.draw import Draw
from orbitquant.kernels.kv_append import Rope
from orbitquant.kernels.limits import MAX_BIASES
from orbitquant.kernels.matrix import Format
from orbitquant.kernels.op import ROW, absmax_int8
from orbitquant.kernels.rms_quant import Activations
from orbitquant.kernels.scoring import MAX_END_IDS, SAMPLER, Scoring, Status, mask_words
from orbitquant.method.codebook import Codebook
from orbitquant.method.trellis import TRELLISES
from orbitquant.method.weights import Weight

DENSE_FORMATS = [format for format in Format if format is not Format.MXFP4]  # Only experts have that.
CODEBOOKS = {
    Format.CODEBOOK4: Codebook.solve(576),
    Format.CODEBOOK5: Codebook.solve(576, 5).on_small_levels(576),
    Format.TRELLIS4: TRELLISES[4],
    Format.TRELLIS3: TRELLISES[3],
}


def integer_codebook(levels):
    """A codebook whose surrogate is exactly these levels."""
    book = Codebook(torch.tensor(levels, dtype=torch.float32), torch.zeros(len(levels) - 1))
    book.__dict__["surrogate"] = (torch.tensor(levels, dtype=torch.int8), 1.0)
    return book


def signed_codebook(magnitudes):
    return integer_codebook([-magnitude for magnitude in reversed(magnitudes)] + magnitudes)


def random_weight(format, rows, columns, codebook=None):
    scales = torch.rand(rows) + 0.5
    if format is Format.MXFP4:
        groups = -(-columns // 32)
        codes = torch.randint(256, (rows, 16 * groups), dtype=torch.uint8)
        return Weight.mxfp4(codes, torch.randint(119, 124, (rows, groups), dtype=torch.uint8))
    if format.is_trellis:
        trellis = codebook or CODEBOOKS[format]
        codes = torch.randint(0, len(trellis.entries), (rows, columns), dtype=torch.uint8) * trellis.nibbles.step
        return Weight.coded(codes, scales / 400, trellis)
    if format.has_codebook:
        codebook = codebook or CODEBOOKS[format]
        codes = torch.randint(0, len(codebook.centroids), (rows, columns), dtype=torch.uint8)
        return Weight.coded(codes, scales, codebook)
    if format is Format.BF16:
        return Weight.dense((torch.randn(rows, columns) / columns**0.5).bfloat16())
    levels = torch.randint(-127, 128, (rows, columns), dtype=torch.int8)
    if format is Format.INT8:
        return Weight(levels, columns, scales / 2000)
    return Weight(levels, columns, ((torch.rand(rows, -(-columns // 32)) + 0.5) / 2000).bfloat16(), grouped=True)


def activations(values, scales, device):
    x = Activations.empty(*values.shape, values.dtype, device)
    x.values.zero_()[:, : values.shape[1]] = values
    x.scales.copy_(scales)
    return x


def random_activations(format, rows, columns, device):
    values = torch.randn(rows, columns)
    if format is Format.BF16:
        return activations(values, torch.rand(rows) + 0.5, device)
    x = activations(*absmax_int8(values), device)
    if format is Format.MXFP4:
        return replace(x, group_scales=(torch.rand(rows, x.values.shape[1] // 32) + 0.5).to(device))
    return x


def make_rows(device, **fields):
    """Active rows with a sequence each, unless the fields say otherwise."""
    count = len(next(iter(fields.values())))
    rows = ROW.zeros(count)
    for name, values in {"sequence": range(count), "active": 1, **fields}.items():
        rows[name] = values
    return ROW.tensor(rows).to(device)


def random_rope(positions, pairs, device):
    angles = torch.arange(positions)[:, None] * 1e4 ** -(torch.arange(pairs) / max(pairs, 1))
    return Rope(torch.cat([angles.cos(), angles.sin()], dim=1).to(device))


def filled_cache(keys, values, lengths, dtype, device):
    """The given [sequences, heads, capacity, head_size], with NaN past each sequence's length."""
    cache = Cache.holding(keys.to(device), values.to(device), dtype)
    for sequence, length in enumerate(lengths):
        for tensor in cache.tensors()[-2:]:
            tensor[sequence, :, length:] = torch.nan
    return cache


def in_pages(cache):
    """The same content, in shuffled pages."""
    sequences = len(cache.keys)
    pages = count_pages(cache.capacity)
    table = torch.randperm(sequences * pages, generator=torch.Generator().manual_seed(0)).to(cache.keys.device)

    def shuffled(tensor):
        padded = tensor.new_zeros(sequences, cache.heads, pages * PAGE_POSITIONS, *tensor.shape[3:])
        padded[:, :, : cache.capacity] = tensor
        return padded.unflatten(2, (pages, -1)).transpose(1, 2).flatten(0, 1)[table.argsort()].contiguous()

    tensors = (cache.keys, cache.values, cache.key_scales, cache.value_scales)
    return Cache(*(None if tensor is None else shuffled(tensor) for tensor in tensors), table.int().view(sequences, -1))


def make_scoring(logits, settings, device, *, first_id=0, ring_size=16):
    """One dict of sampler fields per row, or None for an idle one.

    Beside the fields, `history` lists earlier tokens, `mask` the ids that may be drawn, and `biases` maps ids to
    numbers. A row with a draft token has only `draft_token` and a mask: it belongs to the sampler of the row `of`.
    """
    count = len(logits)
    end_id = first_id + logits.shape[1]
    defaults = dict(temperature=1, top_p=1, repetition_penalty=1, guidance=1, least_kept=1, max_tokens=1 << 30)
    defaults |= dict(allowed_begin=first_id, allowed_end=end_id, status=Status.RUNNING)
    samplers = SAMPLER.zeros(count)
    history = torch.zeros(count, ring_size, dtype=torch.int32)
    allowed = np.zeros((count, 32 * mask_words(end_id)), bool)
    bias_ids = torch.zeros(count, MAX_BIASES, dtype=torch.int32)
    bias_values = torch.full((count, MAX_BIASES), 50.0)  # So that reading past a sampler's count would show.
    # A row's sampler has another number than the row, so that a kernel that confuses the two is caught.
    sampler_of = [(row - 1) % count for row in range(count)]
    rows = dict(position=range(10, 10 + count), sampler=list(sampler_of), token=[0] * count, draft_depth=[0] * count)

    for row, given in enumerate(settings):
        if given is None:
            continue
        fields = defaults | given
        mask = list(fields.pop("mask", None) or [])
        allowed[row, mask] = True
        if "draft_token" in fields:
            sampler = sampler_of[fields["of"]]
            rows_per_token = 2 if samplers["guided"][sampler] else 1
            rows["sampler"][row] = sampler
            rows["token"][row] = fields["draft_token"]
            rows["draft_depth"][row] = (row - fields["of"]) // rows_per_token
            continue

        sampler = sampler_of[row]
        earlier = fields.pop("history", [])
        for index, token in enumerate(earlier):
            history[sampler, index % ring_size] = token
        biases = fields.pop("biases", {})
        for index, (token, bias) in enumerate(biases.items()):
            bias_ids[sampler, index] = token
            bias_values[sampler, index] = bias
        end_ids = (fields.pop("end_ids", []) + [-1] * MAX_END_IDS)[:MAX_END_IDS]
        fields |= dict(history_length=len(earlier), end_ids=end_ids, masked=bool(mask), bias_count=len(biases))
        for name, value in fields.items():
            samplers[name][sampler] = value

    masks = torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little").view(np.int32))
    return Scoring(
        logits.to(device),
        make_rows(device, **rows),
        SAMPLER.tensor(samplers).to(device),
        history.to(device),
        first_id,
        masks.to(device),
        bias_ids.to(device),
        bias_values.to(device),
    )


def sampling_ops(scoring, wanted=None, noise=None):
    drawn = scoring.rows.new_zeros(len(scoring.rows))
    return [Draw(scoring, drawn, wanted, noise), Commit(scoring, drawn)]
