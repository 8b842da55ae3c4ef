"""Quantizes both sets of a song model's weights, calibrated on its own songs."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from orbitquant.formats.checkpoint import Linear
from orbitquant.kernels.cache import Cache
from orbitquant.kernels.op import Op, TorchCall
from orbitquant.method.weights import Weight
from orbitquant.runtime.families.layer_specs import LayerSpec
from orbitquant.runtime.network.layer import Layer
from orbitquant.runtime.network.mixers import MixTokens
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.workspace import Workspace
from orbitquant.runtime.quantize.calibration import CausalMixing
from orbitquant.runtime.quantize.float_layer import CalibrationSequence
from orbitquant.runtime.quantize.job import QuantizeJob
from orbitquant.runtime.quantize.nearest import NearestRounding
from orbitquant.runtime.quantize.rough_copy import free_rough_copy
from orbitquant.runtime.song.acoustic import (
    AcousticNetwork,
    Flow,
    LatentAdapter,
    attend_to_all,
    draw_noise,
    rows_from,
)
from orbitquant.runtime.song.conditioning import Conditioning, condition
from orbitquant.runtime.song.protocol import CONTEXT
from orbitquant.runtime.song.samples import OwnSong, SongBudget, sample_songs
from orbitquant.runtime.song.tokenizer import SongTokenizer
from orbitquant.runtime.song.vae_folder import VaeFolder
from orbitquant.runtime.support.progress import progress

BUDGETS = {"quick": SongBudget(8, 24, 96), "full": SongBudget(24, 128, 384)}
_DRAFT_STEPS = 2
_MEASURED_SONGS = 3  # They give the costs that choose the widths, at times spread along the flow.


@dataclass(frozen=True)
class _FlowPoint:
    """A point on the flow's path from noise to a song's latents."""

    latents: Tensor
    time: float
    conditioning: Conditioning | None  # The draft's keys and values, for the songs that are measured.


class _CalibrationSong:
    """One song's residual streams, which pass through a token layer and an acoustic layer in turn.

    The token layer fills the cache that the song's frames then attend to.
    """

    _cache: Cache

    def __init__(self, tokens: Tensor, frames: Tensor) -> None:
        self._tokens = tokens
        self._frames = frames
        self.positions = len(tokens) + len(frames)

    def tokens(self) -> CalibrationSequence:
        """The sample for the token layers."""
        rows = rows_from(0, len(self._tokens), self._tokens.device)
        return CalibrationSequence(self._tokens, CausalMixing(rows, self._new_cache))

    def frames(self) -> CalibrationSequence:
        """The sample for the acoustic layers, each of which must run just after its token layer."""
        return CalibrationSequence(self._frames, self._attend_to_all, first_position=len(self._tokens))

    def frames_alone(self, layers: Sequence[LayerSpec], conditioning: Conditioning) -> CalibrationSequence:
        """The frames for a pass without the token layers, whose keys and values are given."""

        def attend(layer: Layer) -> MixTokens:
            keys, values = conditioning[layers.index(layer.spec)]
            cache = self._new_cache(layer)
            cache.keys[0, :, : len(self._tokens)] = keys
            cache.values[0, :, : len(self._tokens)] = values
            return self._attend_to_all(layer)

        return replace(self.frames(), mixing=attend)

    def _new_cache(self, layer: Layer) -> Cache:
        """Makes the empty cache that the frames will attend to next, with room for both tokens and frames."""
        self._cache = layer.attention.empty_cache(1, self.positions, torch.float32)
        return self._cache

    def _attend_to_all(self, layer: Layer) -> MixTokens:
        def attend(qkv: Tensor, out: Tensor, work: Workspace) -> list[Op]:
            rows = rows_from(len(self._tokens), len(qkv), qkv.device)
            cache = self._cache
            queries = work.floats("queries", out.shape[1])
            return [
                layer.attention.append(rows, qkv, cache, queries),
                TorchCall(lambda: attend_to_all(queries, cache, layer.attention.spec.scale, out)),
            ]

        return attend


@dataclass(frozen=True)
class SongQuantizeJob(QuantizeJob):
    """Quantizes a song model."""

    vae: VaeFolder | None = None  # The VAE to pack with the model, if any.

    def write_files(self, folder: Path) -> None:
        SongTokenizer(self.source.path)  # Fails early without a valid tokenizer, which the copy would need.
        if self.vae is not None:
            packed = self.vae.pack(folder)
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                packed.chmod(self._weight_file_mode(folder))
        super().write_files(folder)

    def _calibrated_weights(self, nearest: NearestRounding) -> Iterator[tuple[Linear, Weight]]:
        architecture = self.source.architecture
        drafts, points = self._draft_songs(BUDGETS[self._amount], nearest.device)
        free_rough_copy(nearest.device)
        calibration = self._calibration(nearest)
        adapter = LatentAdapter(self.source, calibration.loader)

        embedded = calibration.embed([draft.tokens for draft in drafts])
        songs = []
        for sample, point in zip(embedded, points, strict=True):
            embedded_frames = adapter.embed(point.latents, point.time, adapter.positions(len(point.latents)))
            songs.append(_CalibrationSong(sample.residual, embedded_frames))
        # Guidance also runs the token layers without style and lyrics, so they see every fourth song that way too.
        unconditional = calibration.embed([draft.unconditional_tokens for draft in drafts[::4]])
        tokens = [song.tokens() for song in songs] + unconditional
        frames = [song.frames() for song in songs]
        positions = max(song.positions for song in songs)

        with progress(f"Quantizing to {self.recipe}", 6 * len(architecture.layers) + 1) as advance:
            calibration.find_outliers(tokens[:_MEASURED_SONGS], advance)
            # The two sets' errors have no common measure, so each has the mean width.
            measured = [
                song.frames_alone(architecture.extra_layers, point.conditioning)
                for song, point in zip(songs, points, strict=True)
                if point.conditioning
            ]
            calibration.choose_widths(architecture.layers, tokens[: len(measured)], advance)
            calibration.choose_widths(architecture.extra_layers, measured, advance, partial(_flow_gradients, adapter))
            for layer, acoustic_layer in zip(architecture.layers, architecture.extra_layers, strict=True):
                yield from calibration.layer(layer, tokens, positions).items()
                yield from calibration.layer(acoustic_layer, frames, positions).items()
                advance(1)
            yield from calibration.head(tokens).items()
            yield architecture.embedding, nearest.weight(architecture.embedding)
            advance(1)

    def _draft_songs(self, budget: SongBudget, device: torch.device) -> tuple[list[OwnSong], list[_FlowPoint]]:
        """Samples songs from the model rounded without calibration, each with a flow point at evenly spread times."""
        source = self.source
        loader = self._draft_loader("w4a8")
        network = Network(source.architecture, loader, CONTEXT)
        songs = sample_songs(network, SongTokenizer(source.path), budget)
        acoustic = AcousticNetwork(source, loader)
        stride = math.ceil(len(songs) / _MEASURED_SONGS)
        points = []
        with progress("Solving their latents", len(songs)) as advance:
            for index, song in enumerate(songs):
                noise = draw_noise(index, song.frames, source.settings["latent_dim"])
                conditioning = condition(network, song.tokens)
                latents = Flow(acoustic, conditioning, song.frames).solve(noise, _DRAFT_STEPS)
                # The flow was trained on points of the straight line between latents and noise.
                time = 1 - index / len(songs)
                latents = latents.lerp(noise, time).to(device)
                is_measured = index % stride == stride // 2
                points.append(_FlowPoint(latents, time, conditioning if is_measured else None))
                advance(1)
        return songs, points


def _flow_gradients(adapter: LatentAdapter, residuals: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of each velocity along a random direction, whose square measures the velocity's squared error."""
    gradients: list[Tensor] = []
    for seed, residual in enumerate(residuals):
        with torch.enable_grad():
            hidden = residual.clone().requires_grad_()
            velocity = adapter.read_velocity(hidden)
        direction = draw_noise(seed, *velocity.shape).to(velocity.device)
        gradients += torch.autograd.grad(velocity, hidden, direction)
    return gradients
