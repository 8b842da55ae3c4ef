"""A tower with its weights, and how each back end runs it. Only the tower's thread uses one."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orbitquant.kernels.backend import Backend
from orbitquant.kernels.cpu import CpuBackend
from orbitquant.kernels.graph import release_unused_memory
from orbitquant.kernels.matrix import MAX_WIDTH
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support.locks import fork_safe_lock
from orbitquant.runtime.support.threads import on_new_thread
from orbitquant.runtime.support.torch_state import plain_torch, usable_threads
from orbitquant.runtime.vision.attention import attending_with
from orbitquant.runtime.vision.family import Family, Inputs
from orbitquant.runtime.vision.products import Product, fuse_activations
from orbitquant.runtime.vision.weights import TowerTensors, empty_modules

StopCheck = Callable[[], None]  # It is called between pieces of work, and raises if the rest is not wanted.
_THREAD_COUNT_LOCK = fork_safe_lock()


class Encoder:
    """Runs Transformers' modules as they are, in float32 on a CPU. That serves the torch back end."""

    def __init__(self, folder: ModelFolder, threads: int) -> None:
        self._folder = folder
        self._threads = threads
        self._device = torch.device("cpu")
        self._dtype = torch.float32
        self._modules: nn.ModuleDict | None = None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Sets torch up on a new thread, for all else that it calls."""
        with plain_torch(self._threads), torch.no_grad():
            yield

    def encode(self, family: Family, passes: Sequence[Inputs], check: StopCheck) -> Tensor:
        """An image's embeddings: float32 [parts, tokens, width] on the CPU. The first call loads the weights."""
        if self._modules is None:
            self._modules = self._load(family, check)
        results = []
        with self._on_device(self._modules), attending_with(partial(self._run_all, check)):
            for inputs in passes:
                placed = {name: self._placed(tensor) for name, tensor in inputs.items()}
                results.append(family.embeddings(self._modules, placed).cpu().float())
        return torch.cat(results, dim=1)

    def _load(self, family: Family, check: StopCheck) -> nn.ModuleDict:
        modules = empty_modules(family)
        tensors = TowerTensors(self._folder, family, modules)
        self._replace_layers(modules, tensors, check)
        weights = {name: tensors.read(name).to(self._dtype, copy=True) for name in modules.state_dict()}
        modules.load_state_dict(weights, assign=True)
        for layer in modules.modules():
            if isinstance(layer, nn.Conv2d):
                # Or the residual would lie channel by channel, and every norm would begin by transposing it.
                layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last)
        return modules

    def _replace_layers(self, modules: nn.ModuleDict, tensors: TowerTensors, check: StopCheck) -> None:
        """Puts layers of our own in the place of some that have no weights yet."""

    def _on_device(self, modules: nn.ModuleDict) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else tensor.dtype)

    def _run_all(self, check: StopCheck, pieces: Sequence[Callable[[], None]]) -> None:
        for piece in pieces:
            _run_checked(check, piece)


class CpuEncoder(Encoder):
    """Runs the linear layers on our kernels, and gives the same bits with any number of threads.

    Torch's last bits depend on how it shares an op out. So each of its ops runs on one thread, and attention is cut into
    fixed pieces for threads of our own.
    """

    def __init__(self, folder: ModelFolder, backend: CpuBackend) -> None:
        super().__init__(folder, backend.threads)
        # With the model's own pool of threads, each of its decode steps would wait for a whole product.
        self._backend = CpuBackend(backend.threads, backend.instruction_set)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        _keep_torch_to_this_thread()
        with plain_torch(), torch.no_grad():
            yield

    def _replace_layers(self, modules: nn.ModuleDict, tensors: TowerTensors, check: StopCheck) -> None:
        # The few layers before and behind the blocks keep 16 bits, since their errors are not diluted by a residual.
        within_blocks = {layer for blocks in _block_lists(modules) for layer in blocks.modules()}
        for name, layer in list(modules.named_modules()):
            if isinstance(layer, nn.Linear) and layer.in_features <= MAX_WIDTH:
                check()
                matrix = tensors.read(f"{name}.weight")
                bias = tensors.read(f"{name}.bias") if f"{name}.bias" in tensors else None
                in_8_bits = self._folder.quantized and layer in within_blocks
                modules.set_submodule(name, Product(matrix, bias, self._backend, in_8_bits=in_8_bits))
        fuse_activations(modules)

    def _run_all(self, check: StopCheck, pieces: Sequence[Callable[[], None]]) -> None:
        left = deque(pieces)

        def take_pieces() -> None:
            _keep_torch_to_this_thread()
            while True:
                try:
                    piece = left.popleft()
                except IndexError:
                    return
                _run_checked(check, piece)

        workers = [on_new_thread(take_pieces, "tower's attention") for _ in range(min(self._threads, len(pieces)))]
        wait(workers)
        for worker in workers:
            worker.result()


class GpuEncoder(Encoder):
    """Keeps the weights on the host, and sends each block's to the GPU for as long as it runs.

    So the GPU has only a block and its rows at a time, and nothing between images.
    """

    def __init__(self, folder: ModelFolder, backend: Backend, threads: int) -> None:
        super().__init__(folder, threads)
        self._device = backend.device
        self._dtype = backend.dtype
        # On the model's stream, each copy would wait for its queued steps. And torch hands out the streams of one
        # priority in turn, so an ordinary one could be the very stream on which a step is being captured.
        self._stream = torch.cuda.Stream(self._device, priority=-1)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        try:
            with super().working(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            release_unused_memory(self._device)  # Torch would keep it for this stream alone.

    def _load(self, family: Family, check: StopCheck) -> nn.ModuleDict:
        modules = super()._load(family, check)
        for blocks in _block_lists(modules):
            for index, block in enumerate(list(blocks)):
                blocks[index] = _VisitingBlock(block, self._device)
        return modules

    def _on_device(self, modules: nn.ModuleDict) -> contextlib.AbstractContextManager[None]:
        within_blocks = {id(tensor) for blocks in _block_lists(modules) for tensor in _tensors_of(blocks)}
        return _moved([tensor for tensor in _tensors_of(modules) if id(tensor) not in within_blocks], self._device)


class _VisitingBlock(nn.Module):
    """A block whose weights are on a GPU only while it runs."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.block = block
        self._device = device

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        with _moved(_tensors_of(self.block), self._device):
            return self.block(*arguments, **keywords)


def encoder_for(folder: ModelFolder, backend: Backend, threads: int | None) -> Encoder:
    """The encoder that suits a model's back end. It has no weights yet."""
    if isinstance(backend, CpuBackend):
        return CpuEncoder(folder, backend)
    if backend.device.type == "cuda":
        return GpuEncoder(folder, backend, usable_threads(threads))
    return Encoder(folder, usable_threads(threads))


def _run_checked(check: StopCheck, piece: Callable[[], None]) -> None:
    check()
    piece()


def _block_lists(modules: nn.Module) -> list[nn.ModuleList]:
    return [module for module in modules.modules() if isinstance(module, nn.ModuleList)]


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


@contextlib.contextmanager
def _moved(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Gives some modules' tensors copies of their data on a device, until the block ends."""
    with contextlib.ExitStack() as restore:
        for tensor in tensors:
            restore.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.data.to(device)
        yield


def _keep_torch_to_this_thread() -> None:
    """Makes a new thread run its torch ops without helpers, for good. No other thread's count changes."""
    with _THREAD_COUNT_LOCK:
        count_for_new_threads = torch.get_num_threads()
        if count_for_new_threads == 1:
            return
        # The call sets its own thread's count and that of all later threads. So another thread puts the latter back.
        torch.set_num_threads(1)
        on_new_thread(partial(torch.set_num_threads, count_for_new_threads), "thread count").result()
