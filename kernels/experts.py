"""The ops of a mixture of experts: choosing them, multiplying by the chosen ones, and adding up their results."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from orbitquant.kernels.layouts import TILE_ROWS
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.kernels.matmul import Activation, Matmul, activated
from orbitquant.kernels.matrix import Matrix
from orbitquant.kernels.op import Op, check_floats, check_tensor
from orbitquant.kernels.rms_quant import Activations

MAX_EXPERTS, MAX_CHOSEN = 1024, 32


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
        if not 1 <= chosen <= min(experts, MAX_CHOSEN) or experts > MAX_EXPERTS:
            raise ValueError(f"cannot choose {chosen} of {experts} experts; at most {MAX_CHOSEN} of {MAX_EXPERTS}.")
        choices = torch.empty(rows, chosen, dtype=torch.int32, device=device)
        slots, groups = choices.new_empty(rows * chosen), choices.new_empty(min(experts, rows * chosen), 3)
        return cls(choices, torch.empty(rows, chosen, device=device), slots, groups, experts)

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
    logits: Tensor
    among_chosen: bool  # The softmax that gives the weights covers only the chosen experts.
    expert_scales: Tensor
    routing: Routing

    def __post_init__(self) -> None:
        routing, device = self.routing, self.routing.choices.device
        check_floats("logits", self.logits, (routing.rows, routing.experts), device)
        check_tensor("expert_scales", self.expert_scales, torch.float32, (routing.experts,), device)

    def reference(self) -> None:
        routing, logits = self.routing, self.logits.nan_to_num(torch.inf, torch.inf, -torch.inf)
        bests, choices = (part[:, : routing.chosen] for part in logits.sort(dim=1, descending=True, stable=True))
        shares = bests.softmax(dim=1) if self.among_chosen else logits.softmax(dim=1).gather(1, choices)
        routing.choices.copy_(choices)
        routing.weights.copy_(shares * self.expert_scales[choices])

        experts = choices.flatten()
        routing.slots.copy_(experts.sort(stable=True).indices)
        counts = experts.new_zeros(routing.experts).scatter_add_(0, experts, torch.ones_like(experts))
        used_first = (counts == 0).int().sort(stable=True).indices[: routing.group_count]
        groups = torch.stack([used_first, (counts.cumsum(0) - counts)[used_first], counts[used_first]], dim=1)
        routing.groups.copy_(groups * (groups[:, 2:] > 0))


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

    def __post_init__(self) -> None:
        slots = len(self.routing.slots)
        if self.x.rows not in (self.routing.rows, slots) or self.weight.tiles % self.routing.experts:
            raise ValueError(f"{self.x.rows} rows and {self.weight.tiles} tiles do not fit the routing.")
        check_floats("out", self.out, (slots, self.out.shape[-1]), self.weight.device)
        self._product(0, self.x, self.out[: self.x.rows])

    @property
    def first_expert(self) -> Matrix:
        return self._matrix(0)

    def reference(self) -> None:
        x, routing = self.x, self.routing
        slots_per_input = len(routing.slots) // x.rows
        if not x.values.is_cpu and routing.rows <= MAX_DECODE_ROWS:
            return self._without_waiting(slots_per_input)
        for expert, slots in routing.slots_by_expert():
            inputs, out = slots // slots_per_input, self.out.new_empty(len(slots), self.out.shape[1])
            self._product(expert, Activations(x.values[inputs], x.scales[inputs], x.columns), out).reference()
            self.out[slots] = out

    def _without_waiting(self, slots_per_input: int) -> None:
        """Copies out a matrix for each slot, since under graph capture the host cannot read the choices."""
        x, choices = self.x, self.routing.choices.flatten().long()
        levels = self.weight.levels().unflatten(0, (self.routing.experts, -1))[choices]
        inputs = torch.arange(len(choices), device=choices.device) // slots_per_input
        sums = (levels @ x.values[inputs, : x.columns, None].to(levels.dtype))[..., 0].float()
        y = sums * (x.scales[inputs, None] * self.weight.scales.view(self.routing.experts, -1)[choices])
        self.out.copy_(activated(y, self.activation, self.gated)[:, : self.out.shape[1]])

    def _matrix(self, expert: int) -> Matrix:
        padded = self.weight.tiles // self.routing.experts * TILE_ROWS
        return self.weight.row_range(expert * padded, expert * padded + (padded if self.gated else self.out.shape[1]))

    def _product(self, expert: int, x: Activations, out: Tensor) -> Matmul:
        return Matmul(x, self._matrix(expert), out, activation=self.activation, gated=self.gated)


@dataclass(frozen=True, eq=False)
class Blend(Op):
    """Adds up each row's slots of x by their weights, and with them any expert that all rows share."""

    kernel = "blend"
    x: Tensor
    routing: Routing
    out: Tensor
    accumulate: bool
    shared: Tensor | None = None
    shared_logits: Tensor | None = None  # [rows, 1]. The shared expert's weight is their sigmoid.

    def __post_init__(self) -> None:
        rows, width, device = self.routing.rows, self.out.shape[-1], self.routing.choices.device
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
        (self.out.add_ if self.accumulate else self.out.copy_)(total)
