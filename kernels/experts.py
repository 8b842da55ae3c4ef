"""The ops of a mixture of experts: choosing them, multiplying by the chosen ones, and adding up their results."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from orbitquant.formats.layouts import TILE_ROWS
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.kernels.matmul import Activation, ClampedGate, Matmul, activated
from orbitquant.kernels.matrix import Matrix
from orbitquant.kernels.op import Op, check_floats, check_tensor
from orbitquant.kernels.rms_quant import Activations

MAX_EXPERTS = 1024
MAX_CHOSEN = 32  # For one row.


@dataclass(frozen=True, eq=False)
class Routing:
    """Which experts the rows go to. Choice j of row m has the slot m * chosen + j."""

    choices: Tensor  # int32 [rows, chosen]
    weights: Tensor  # float32 [rows, chosen]
    slots: Tensor  # int32 [rows * chosen], in order of their experts
    groups: Tensor  # int32 [group_count, 3]: an expert, and the beginning and length of its run of `slots`
    experts: int

    @classmethod
    def empty(cls, rows: int, chosen: int, experts: int, device: torch.device) -> "Routing":
        """Allocates the buffers for `rows` rows that each choose `chosen` of the `experts`."""
        if not 1 <= chosen <= min(experts, MAX_CHOSEN) or experts > MAX_EXPERTS:
            raise ValueError(f"cannot choose {chosen} of {experts} experts; at most {MAX_CHOSEN} of {MAX_EXPERTS}.")
        return cls(
            choices=torch.empty(rows, chosen, dtype=torch.int32, device=device),
            weights=torch.empty(rows, chosen, device=device),
            slots=torch.empty(rows * chosen, dtype=torch.int32, device=device),
            groups=torch.empty(min(experts, rows * chosen), 3, dtype=torch.int32, device=device),
            experts=experts,
        )

    @property
    def rows(self) -> int:
        return self.choices.shape[0]

    @property
    def chosen(self) -> int:
        return self.choices.shape[1]

    @property
    def group_count(self) -> int:
        return self.groups.shape[0]

    def slots_by_expert(self) -> Iterator[tuple[int, Tensor]]:
        """Each expert that was chosen, with its slots. It waits for the device."""
        for expert, begin, count in self.groups.tolist():
            if count:
                yield expert, self.slots[begin : begin + count].long()


@dataclass(frozen=True, eq=False)
class Route(Op):
    """Gives each row the experts with the highest logits, and groups the slots by expert."""

    kernel = "route"
    logits: Tensor  # float32 [rows, experts]
    among_chosen: bool  # The softmax that gives the weights covers only the chosen experts.
    expert_scales: Tensor  # float32 [experts]: a factor for each expert's weight
    routing: Routing

    def __post_init__(self) -> None:
        routing = self.routing
        device = routing.choices.device
        check_floats("logits", self.logits, (routing.rows, routing.experts), device)
        check_tensor("expert_scales", self.expert_scales, torch.float32, (routing.experts,), device)

    def reference(self) -> None:
        routing = self.routing
        logits = self.logits.nan_to_num(nan=torch.inf, posinf=torch.inf, neginf=-torch.inf)
        ranking = logits.sort(dim=1, descending=True, stable=True)
        choices = ranking.indices[:, : routing.chosen]
        if self.among_chosen:
            shares = ranking.values[:, : routing.chosen].softmax(dim=1)
        else:
            shares = logits.softmax(dim=1).gather(1, choices)
        routing.choices.copy_(choices)
        routing.weights.copy_(shares * self.expert_scales[choices])

        expert_of_slot = choices.flatten()
        routing.slots.copy_(expert_of_slot.sort(stable=True).indices)
        counts = choices.new_zeros(routing.experts).scatter_add_(0, expert_of_slot, torch.ones_like(expert_of_slot))
        begins = counts.cumsum(0) - counts
        # The chosen experts come first, in order. Any groups that are left over hold zeros.
        listed = (counts == 0).int().sort(stable=True).indices[: routing.group_count]
        groups = torch.stack([listed, begins[listed], counts[listed]], dim=1)
        routing.groups.copy_(groups.masked_fill(groups[:, 2:] == 0, 0))


@dataclass(frozen=True, eq=False)
class ExpertMatmul(Op):
    """Computes out [slots, N], each row with its own expert's part of `weight`. x has a row for each slot or row."""

    kernel = "expert_matmul"
    x: Activations
    weight: Matrix  # All experts' matrices, one after another, each in whole tiles.
    routing: Routing
    out: Tensor
    activation: Activation = Activation.NONE
    gated: bool = False
    bias: Tensor | None = None  # float32, with an element for each of the weight's padded rows
    clamp: ClampedGate | None = None  # For a gated product without an activation.

    def __post_init__(self) -> None:
        slots = len(self.routing.slots)
        if self.x.rows not in (self.routing.rows, slots) or self.weight.tiles % self.routing.experts:
            raise ValueError(f"{self.x.rows} rows and {self.weight.tiles} tiles do not fit the routing.")
        check_floats("out", self.out, (slots, self.out.shape[-1]), self.weight.device)
        check_tensor("bias", self.bias, torch.float32, (self.weight.tiles * TILE_ROWS,), self.weight.device)
        if self.clamp and (not self.gated or self.activation is not Activation.NONE or self.clamp.limit <= 0):
            raise ValueError("a clamped gate needs a positive limit, and a gated product without an activation.")
        # Making a Matmul checks the remaining arguments.
        Matmul(self.x, self.first_expert, self.out[: self.x.rows], gated=self.gated)

    @property
    def first_expert(self) -> Matrix:
        """The matrix that the kernels are given. They find the other experts' behind it in memory."""
        return self._matrix(0)

    def reference(self) -> None:
        x = self.x
        slots_per_input = len(self.routing.slots) // x.rows
        if not x.values.is_cpu and self.routing.rows <= MAX_DECODE_ROWS:
            self._multiply_without_waiting(slots_per_input)
            return
        for expert, slots in self.routing.slots_by_expert():
            matrix = self._matrix(expert)
            bias = None if self.bias is None else self.bias.view(self.routing.experts, -1)[expert]
            y = self.out.new_empty(len(slots), matrix.rows)
            Matmul(x.select(slots // slots_per_input), matrix, y, bias).reference()
            self.out[slots] = self._activated(y)

    def _multiply_without_waiting(self, slots_per_input: int) -> None:
        """Copies out a matrix for each slot, since under graph capture the host cannot read the choices."""
        x = self.x
        choices = self.routing.choices.flatten().long()
        levels = self.weight.levels().unflatten(0, (self.routing.experts, -1))[choices]
        input_rows = torch.arange(len(choices), device=choices.device) // slots_per_input
        sums = (levels @ x.levels(levels.dtype)[input_rows, :, None])[..., 0].float()
        y = sums * (x.scales[input_rows, None] * self.weight.scales.view(self.routing.experts, -1)[choices])
        if self.bias is not None:
            y += self.bias.view(self.routing.experts, -1)[choices]
        self.out.copy_(self._activated(y))

    def _activated(self, y: Tensor) -> Tensor:
        return activated(y, self.activation, self.gated, self.clamp)[:, : self.out.shape[1]]

    def _matrix(self, expert: int) -> Matrix:
        padded_rows = self.weight.tiles // self.routing.experts * TILE_ROWS
        rows = padded_rows if self.gated else self.out.shape[1]
        begin = expert * padded_rows
        return self.weight.row_range(begin, begin + rows)


@dataclass(frozen=True, eq=False)
class Blend(Op):
    """Adds up each row's slots of x by their weights, and with them any expert that all rows share."""

    kernel = "blend"
    x: Tensor  # float32 [slots, width]
    routing: Routing
    out: Tensor  # float32 [rows, width]
    accumulate: bool  # The sum is added to `out`, rather than stored.
    shared: Tensor | None = None  # [rows, width]: the shared expert's results
    shared_logits: Tensor | None = None  # [rows, 1]. The shared expert's weight is their sigmoid.

    def __post_init__(self) -> None:
        rows = self.routing.rows
        width = self.out.shape[-1]
        device = self.routing.choices.device
        check_floats("x", self.x, (len(self.routing.slots), width), device)
        check_floats("out", self.out, (rows, width), device)
        if self.shared is not None:
            assert self.shared_logits is not None
            check_floats("shared", self.shared, (rows, width), device)
            check_floats("shared_logits", self.shared_logits, (rows, 1), device)

    def reference(self) -> None:
        total = (self.x.unflatten(0, (self.routing.rows, -1)) * self.routing.weights[..., None]).sum(dim=1)
        if self.shared is not None and self.shared_logits is not None:
            total = total + self.shared_logits.sigmoid() * self.shared
        if self.accumulate:
            self.out.add_(total)
        else:
            self.out.copy_(total)
