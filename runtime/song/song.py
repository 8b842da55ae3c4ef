"""A song, as far as its stages have made it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from orbitquant.runtime.song.protocol import SAMPLE_RATE
from orbitquant.runtime.song.request import SongRequest
from orbitquant.runtime.song.storage import save_whole


@dataclass(eq=False, repr=False)
class Song:
    request: SongRequest
    draw: str
    weights: dict[str, Any]  # Names and digests of the model and the VAE, with the recipe and the calibration.
    finished: list[str] = field(default_factory=list)  # The names of the finished stages, from storage.STAGES.

    score: str | None = None  # ABC notation; None with cot="off".
    score_ids: list[int] = field(default_factory=list)
    prefix: list[int] = field(default_factory=list)
    codes: list[int] = field(default_factory=list)  # 25 a second, from 0 to 32767.
    latents: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))  # [codes, 64]
    audio: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.float32))  # [samples, 2], within -1 and 1.
    sample_rate: int = SAMPLE_RATE

    truncated: dict[str, bool] = field(default_factory=dict)  # Whether a token stage met max_tokens before its end.
    timing: dict[str, Any] = field(default_factory=dict)
    runtime: dict[str, Any] = field(default_factory=dict)  # The back end, its options and its fallbacks.

    def __repr__(self) -> str:
        return f"<Song {self.request.id!r}, {len(self.audio) / self.sample_rate:.1f} s>"

    def save(self, folder: str | Path, *, format: str = "flac") -> Path:
        """Writes all files into a new or empty folder, which appears whole or not at all. Returns the audio's path."""
        return save_whole(self, Path(folder).expanduser().resolve(), format)
