"""A model's weights on a back end. It holds no state of any request."""

from torch import Tensor

from orbitquant.kernels.embed import Embed
from orbitquant.kernels.matrix import Matrix
from orbitquant.kernels.rms_quant import Mixing
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.network.head import Head
from orbitquant.runtime.network.layer import Layer, rope_table
from orbitquant.runtime.network.projection import Loader, Projection, rotation_and_scales
from orbitquant.weights import Weight


class Embedding:
    def __init__(self, architecture: Architecture, weight: Weight, loader: Loader, table: Matrix | None = None) -> None:
        """Loads the embedding. For a tied one, `table` is the head's matrix, which the back end holds already."""
        rotation, scales = rotation_and_scales(weight)
        self.table = table or loader.packer.matrix("embedding", lambda: weight)
        self._mixing = Mixing.of(rotation, architecture.embedding_scale / scales, None, loader.backend.device)
        self._positions = loader.vector(architecture.position_table) if architecture.position_table else None

    def op(self, rows: Tensor, out: Tensor) -> Embed:
        return Embed(rows, self.table, self._mixing, out, self._positions)


class Network:
    def __init__(
        self, architecture: Architecture, loader: Loader, max_length: int, *, selective_head: bool = False
    ) -> None:
        self.architecture, self.backend, self.max_length = architecture, loader.backend, max_length
        # The largest tensors load first, when their temporary copies add least to the peak memory.
        weight = loader.checkpoint.weight(architecture.head.linears[0])
        self.head = Head(architecture, weight, loader, selective=selective_head)
        if not architecture.tied:
            weight = loader.checkpoint.weight(architecture.embedding)
        self.embedding = Embedding(architecture, weight, loader, self.head.matrix if architecture.tied else None)
        del weight

        specs = {layer.attention.rope for layer in architecture.layers}
        tables = {spec: rope_table(spec, max_length, self.backend.device) for spec in specs}
        self.layers = [Layer(spec, loader, tables[spec.attention.rope]) for spec in architecture.layers]

    @property
    def layer_bytes(self) -> int:
        projections = (projection for layer in self.layers for projection in layer.projections.values())
        return sum(projection.nbytes for projection in projections if isinstance(projection, Projection))

    def rope_offset(self, length: int) -> int:
        """The first row of the RoPE table for a sequence of this length: 0, or the start of LongRoPE's long one."""
        switch = self.architecture.rope_switch
        return self.max_length if switch is not None and length > switch else 0
