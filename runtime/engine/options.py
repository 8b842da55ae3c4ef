"""How the engine keeps its cache and launches its steps."""

import math
from dataclasses import dataclass

import torch

from orbitquant.kernels.attention import AttentionSchedule
from orbitquant.kernels.backend import Backend
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.support.torch_state import usable_threads

_QUEUED_STEPS = 4  # An estimate: enough that a GPU never waits for Python, few enough to waste little past a stop.


@dataclass(frozen=True)
class EngineOptions:
    """The load options that concern the engine, settled for one back end."""

    cache_dtype: torch.dtype
    layout: AttentionSchedule = AttentionSchedule.ORDERED
    saves_memory: bool = False  # The pools of pages grow as late as they can, and shrink when no request is left.
    queue_depth: int = 1  # Steps launched before the host waits for the first of them.
    graph: bool = True
    prompt_cache: bool = False
    disk_cache_bytes: int = 0  # For the prompt cache of each network that has an identity.
    speculation: bool = False
    torch_threads: int | None = None  # Only for the torch back end. The native ones have their own.

    @classmethod
    def of(cls, options: LoadOptions, backend: Backend, kv: str) -> "EngineOptions":
        """Derives them from the user's options. `kv` is the cache's type, with any default filled in."""
        return cls(
            cache_dtype=torch.int8 if kv == "int8" else backend.dtype,
            layout=AttentionSchedule[options.attention.upper()],
            saves_memory=options.profile == "memory",
            queue_depth=_QUEUED_STEPS if options.profile == "fast" and backend.device.type == "cuda" else 1,
            graph=options.graph and backend.captures_graphs,
            prompt_cache=options.prompt_cache,
            disk_cache_bytes=math.ceil(options.disk_cache * 1e9),
            # On the torch ops a row's last bits depend on how many rows there are.
            speculation=options.speculation and backend.name != "torch",
            torch_threads=usable_threads(options.threads) if backend.name == "torch" else None,
        )
