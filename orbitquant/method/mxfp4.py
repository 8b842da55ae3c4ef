"""MXFP4, in which gpt-oss publishes its experts: an FP4 nibble for each weight, and a power of two for every 32."""

import torch
from torch import Tensor

from orbitquant.method.codebook import Codebook
from orbitquant.method.packing import look_up

MXFP4_BITS = 4.25  # For each weight, with its share of a scale.
LARGEST_EXPONENT = 252  # Above it the largest code overflows float32, and 255 stands for NaN.

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device="cpu")
# A nibble's top bit is its sign. Nothing is ever rounded to these values, so they have no boundaries.
FP4 = Codebook(torch.cat([_MAGNITUDES, -_MAGNITUDES]), _MAGNITUDES[:0])
# The two bfloat16 weights of each byte, as one word.
_PAIRS = torch.cartesian_prod(FP4.centroids, FP4.centroids).flip(1).bfloat16().view(torch.int32).flatten()


def powers_of_two(exponents: Tensor) -> Tensor:
    """The float32 scales 2 ** (byte - 127) of uint8 exponents. The byte 0, whose scale is subnormal, gives 0."""
    return (exponents.int() << 23).view(torch.float32)


def expand(codes: Tensor, exponents: Tensor) -> Tensor:
    """The weights [N, K] of packed codes [N, K / 2] and exponents [N, K / 32]. They are exact in bfloat16."""
    weights = look_up(_PAIRS, codes).view(torch.bfloat16)
    weights.unflatten(1, (exponents.shape[1], -1)).mul_(powers_of_two(exponents).bfloat16()[:, :, None])
    return weights
