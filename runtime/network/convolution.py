"""A short causal convolution on a back end."""

from collections.abc import Iterator

from torch import Tensor

from orbitquant.kernels.op import Op
from orbitquant.kernels.recurrent import GatedConvolve, States
from orbitquant.runtime.families.layer_specs import ConvolutionSpec
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.network.workspace import Workspace


class Convolution:
    """A sequence's state is its latest inputs, `state_size` floats."""

    def __init__(self, spec: ConvolutionSpec, loader: Loader) -> None:
        self.spec = spec
        self.state_size = spec.state_size
        self.taps = loader.vector(spec.weight)[:, 0].T.contiguous()

    def ops(self, states: States, qkv: Tensor, out: Tensor, work: Workspace) -> Iterator[Op]:
        """Yields its op as a layer's mixer. `qkv` is [rows, inner gates | outer gates | input]."""
        width = self.spec.channels
        in_gates, out_gates, x = (qkv[:, begin : begin + width] for begin in range(0, 3 * width, width))
        yield GatedConvolve(states, x, self.taps, out, in_gates, out_gates, self.spec.dilation)
