"""An encoder such as BERT, as Transformers' own module in float32."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from orbitquant.errors import InputError, one_line
from orbitquant.runtime.embed.pooling import Pool
from orbitquant.runtime.families.config import parse
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support.locks import fork_safe_lock
from orbitquant.runtime.support.torch_state import plain_torch, usable_threads

# The most tokens of a batch, padding included. A CPU's should stay in its caches, and the GPU's is an estimate.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
_MOST_PADDING = {"cpu": 64, "cuda": 4096}  # More padding tokens than that take longer than a further batch.
# The pooler and the heads of pretraining have no effect on hidden states. Old folders also store constant tables.
_UNUSED_TENSORS = re.compile(r"(.*\.)?(pooler\..*|position_ids)|(cls|lm_head|head|decoder|vocab_\w+)\..*")
_LOADING_LOCK = fork_safe_lock()


class EncoderNetwork:
    """A network in which every token sees the whole text. Texts of like length run as one batch."""

    def __init__(self, folder: ModelFolder, device: torch.device, threads: int | None) -> None:
        self.max_length = folder.architecture.context
        self._name = folder.name
        self.device = device
        self._threads = usable_threads(threads)
        self._module = _load_module(folder).to(device)

    def fill(self, texts: Sequence[list[int]], pools: Sequence[Pool]) -> None:
        with plain_torch(self._threads), torch.inference_mode():
            for batch in _batches([len(ids) for ids in texts], self.device.type):
                states = self._hidden_states([texts[index] for index in batch])
                for index, padded in zip(batch, states, strict=True):
                    pools[index].add(0, padded[: len(texts[index])])

    def close(self) -> None:
        self._module = None

    def _hidden_states(self, texts: Sequence[list[int]]) -> torch.Tensor:
        """The last layer's states [texts, longest text, width]. Those past a text's end mean nothing."""
        module = self._module
        if module is None:
            raise InputError(f"{self._name} was closed. Load it again.")
        ids = np.zeros((len(texts), max(map(len, texts))), np.int64)
        mask = np.zeros_like(ids)
        for row, text in enumerate(texts):
            ids[row, : len(text)] = text
            mask[row, : len(text)] = 1
        output = module(
            input_ids=torch.from_numpy(ids).to(self.device), attention_mask=torch.from_numpy(mask).to(self.device)
        )
        states: torch.Tensor = output.last_hidden_state
        return states


def _batches(lengths: Sequence[int], device_type: str) -> Iterator[list[int]]:
    """Yields the indices of texts that run together, the longest first."""
    batch: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch:
            longest = lengths[batch[0]]
            padding += longest - lengths[index]
            if (len(batch) + 1) * longest > _BATCH_TOKENS[device_type] or padding > _MOST_PADDING[device_type]:
                yield batch
                batch = []
                padding = 0
        batch.append(index)
    if batch:
        yield batch


def _load_module(folder: ModelFolder) -> Any:
    """Builds the module from tensors that we have read, so that Transformers opens no file of the folder."""
    from transformers import MODEL_MAPPING

    config = parse(folder.settings | {"architectures": None, "use_cache": False, "return_dict": True})
    # A config can name an attention kernel on the hub, which would be downloaded and run.
    config._attn_implementation = None
    module_class: Any = MODEL_MAPPING[type(config)]
    files = folder.checkpoint.files
    tensors = {name: files[name] for name in files.names}
    try:
        # A missing pooler is filled with random numbers, which must not come from the caller's generator.
        with _LOADING_LOCK, _quiet_transformers(), torch.random.fork_rng(devices=[]):
            module, report = module_class.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except (ValueError, KeyError) as error:
        raise InputError(f"config.json is invalid: {one_line(error)}") from error

    faults = {
        "lacks the tensor": report["missing_keys"],
        "has another shape than its config says for": [name for name, *_ in report["mismatched_keys"]],
        "holds a tensor that its config does not explain,": report["unexpected_keys"],
    }
    for fault, names in faults.items():
        for name in sorted(names):
            if not _UNUSED_TENSORS.fullmatch(name):
                raise InputError(f"{folder.path} {fault} {name}. Use a whole checkpoint with its own config.")
    _store_weights_by_input(module)
    return module


def _store_weights_by_input(module: torch.nn.Module) -> None:
    """Lays each matrix out as [inputs, outputs] in memory, which a CPU multiplies faster by the few rows of a query."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = layer.weight.data.T.contiguous().T


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hides Transformers' progress bar, and its report on the tensors, which we judge ourselves."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda make, arguments, settings: make(*arguments, **settings | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
