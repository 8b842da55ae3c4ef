"""The ops of hyper-connections, in which a row has several residual streams side by side."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from orbitquant.kernels.op import Op, check_floats, check_tensor

_LEAST_MATCH = 1e-6


def _normalized(streams: Tensor, weight: Tensor, eps: float) -> Tensor:
    """An RMS norm of each of the streams [rows, count, width], with its own part of the weight [count * width]."""
    return functional.rms_norm(streams, streams.shape[2:], eps=eps) * weight.view(streams.shape[1:])


@dataclass(frozen=True, eq=False)
class Inject(Op):
    """Adds a sublayer's result to each stream under a gate, and normalizes the streams for the next sublayer."""

    kernel = "inject"
    streams: Tensor  # float32 [rows, count * width], changed in place
    count: int
    eps: float
    weight: Tensor  # The norm's, [count * width].
    normalized: Tensor  # In the shape of the streams.
    update: Tensor | None = None  # [rows, width]. Without it, the streams stay as they are.
    # [rows, count * count]: for each stream, the shares whose sum is its gate's logit. Without them, every gate is 1.
    gates: Tensor | None = None
    starts: bool = False  # The streams count as zero before the update.
    gate_weights: Tensor | None = None  # [count, count * width]: from the normalized streams to the next logits.
    next_gates: Tensor | None = None

    def __post_init__(self) -> None:
        rows, columns = self.streams.shape
        device = self.streams.device
        check_floats("streams", self.streams, (rows, columns // self.count * self.count), device)
        check_floats("normalized", self.normalized, (rows, columns), device)
        check_floats("update", self.update, (rows, columns // self.count), device)
        check_floats("gates", self.gates, (rows, self.count**2), device)
        check_floats("next_gates", self.next_gates, (rows, self.count**2), device)
        check_tensor("weight", self.weight, torch.float32, (columns,), device)
        check_tensor("gate_weights", self.gate_weights, torch.float32, (self.count, columns), device)
        if (self.gate_weights is None) != (self.next_gates is None) or (self.starts and self.update is None):
            raise ValueError("next_gates need gate_weights, and streams can only start from an update.")

    def reference(self) -> None:
        # The copies are for autograd, since later ops overwrite these buffers.
        streams = self.streams.unflatten(1, (self.count, -1)).clone()
        if self.update is not None:
            update = self.update[:, None].clone().expand_as(streams)
            if self.gates is not None:
                update = update * 2 * self.gates.unflatten(1, (self.count, -1)).sum(dim=2, keepdim=True).sigmoid()
            streams = update if self.starts else streams + update
            self.streams.copy_(streams.flatten(1))
        normalized = _normalized(streams, self.weight, self.eps)
        self.normalized.copy_(normalized.flatten(1))
        if self.gate_weights is not None and self.next_gates is not None:
            shares = torch.einsum("rsw,gsw->rgs", normalized, self.gate_weights.unflatten(1, (self.count, -1)))
            self.next_gates.copy_(shares.flatten(1))


@dataclass(frozen=True, eq=False)
class Merge(Op):
    """Makes a sublayer's input: the mean of the normalized streams, each element weighted by its logit's sigmoid."""

    kernel = "merge"
    normalized: Tensor  # float32 [rows, count * width]
    logits: Tensor
    out: Tensor  # [rows, width]

    def __post_init__(self) -> None:
        rows, width = self.out.shape
        shape = (rows, self.normalized.shape[-1] // width * width)
        check_floats("out", self.out, (rows, width), self.out.device)
        check_floats("normalized", self.normalized, shape, self.out.device)
        check_floats("logits", self.logits, shape, self.out.device)

    def reference(self) -> None:
        weighted = self.normalized * self.logits.sigmoid()
        self.out.copy_(weighted.unflatten(1, (-1, self.out.shape[1])).mean(dim=1))


@dataclass(frozen=True, eq=False)
class Recall(Op):
    """Adds the value of a token's n-grams to each stream, as far as their key matches it.

    It also normalizes what it has added, for the convolution that follows.
    """

    kernel = "recall"
    streams: Tensor  # float32 [rows, count * width], changed in place
    queries: Tensor  # The normalized streams.
    keys: Tensor  # In the shape of the streams, and not yet normalized.
    value: Tensor  # [rows, width]
    eps: float
    key_weight: Tensor  # Of the keys' norm, [count * width].
    out_weight: Tensor
    out: Tensor

    def __post_init__(self) -> None:
        rows, width = self.value.shape
        columns = self.streams.shape[-1] // width * width
        device = self.streams.device
        check_floats("value", self.value, (rows, width), device)
        for name in ("streams", "queries", "keys", "out"):
            check_floats(name, getattr(self, name), (rows, columns), device)
        for name in ("key_weight", "out_weight"):
            check_tensor(name, getattr(self, name), torch.float32, (columns,), device)

    def reference(self) -> None:
        width = self.value.shape[1]
        keys = _normalized(self.keys.unflatten(1, (-1, width)), self.key_weight, self.eps)
        match = (keys * self.queries.unflatten(1, (-1, width))).sum(dim=2, keepdim=True) / width**0.5
        recalled = (match.sign() * match.abs().clamp_min(_LEAST_MATCH).sqrt()).sigmoid() * self.value[:, None]
        self.streams.add_(recalled.flatten(1))
        self.out.copy_(_normalized(recalled, self.out_weight, self.eps).flatten(1))
