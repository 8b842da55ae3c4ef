"""`orbitquant generate` with a song model."""

import time
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from orbitquant.errors import InputError
from orbitquant.files import read_json, read_passage, read_text
from orbitquant.runtime.cli.output import note, print_json
from orbitquant.runtime.engine.request import check_choice
from orbitquant.runtime.load import load_song_source
from orbitquant.runtime.song.config import DEFAULT_CONFIG
from orbitquant.runtime.song.request import SongRequest, parse_request, refuse_text_settings
from orbitquant.runtime.song.source import SongSource, refuse_songs
from orbitquant.runtime.song.storage import AUDIO_SUBTYPES, STAGES, SongFolder, claimed_folder
from orbitquant.runtime.store.folder import open_folder
from orbitquant.runtime.support.options import DEFAULT_MODEL, LoadOptions
from orbitquant.runtime.text.prompts import Settings


def _flag(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Songs")


AudioFormat = Annotated[str, _flag("flac (24-bit) or wav (32-bit float).")]
OdeSteps = Annotated[int | None, _flag("Steps of the acoustic solver; 32 by default.")]
Vae = Annotated[str | None, _flag("standard, legacy, a folder or a hub id.")]


@dataclass(frozen=True)
class SongFlags:
    request: Annotated[Path | None, _flag("A JSON request file. The other flags override it.")] = None
    style: Annotated[str | None, _flag("Genre, voice, instruments, tempo.")] = None
    lyrics: Annotated[str | None, _flag("The words, in sections.")] = None
    lyrics_file: Annotated[Path | None, _flag("Read the lyrics from a UTF-8 file; - is standard input.")] = None
    abc_file: Annotated[Path | None, _flag("A score in ABC notation, instead of the model's own.")] = None
    cot: Annotated[str | None, _flag("The score: full (default), melody or off.")] = None
    id: Annotated[str | None, _flag("The name of the song's folder; song by default.")] = None
    output: Annotated[Path, _flag("Where that folder goes.")] = Path("runs/default")
    format: AudioFormat = "flac"
    ode_steps: OdeSteps = None
    config: Annotated[Path | None, _flag("A JSON generation config.")] = None
    vae: Vae = None
    stage: Annotated[str, _flag("The last stage to run: plan (the score) or audio.")] = "audio"
    resume: Annotated[bool, _flag("Go on from the stages that the folder holds.", "--resume")] = False
    quiet: Annotated[bool, _flag("Show no progress of the stages.", "--quiet", "--no-progress")] = False

    def __post_init__(self) -> None:
        check_choice("format", self.format, tuple(AUDIO_SUBTYPES))
        check_choice("stage", self.stage, ("plan", "audio"))
        if self.lyrics is not None and self.lyrics_file is not None:
            raise InputError("--lyrics and --lyrics-file both give the lyrics. Drop one of them.")

    def given(self) -> list[str]:
        return ["--" + each.name.replace("_", "-") for each in fields(self) if getattr(self, each.name) != each.default]

    def song_request(self, seed: int | None, cfg_scale: float | None) -> SongRequest:
        keys = read_json(self.request) if self.request else {}
        lyrics = read_passage(self.lyrics_file) if self.lyrics_file else self.lyrics
        flags = {
            "style": self.style,
            "lyrics": lyrics,
            "abc": read_text(self.abc_file) if self.abc_file else None,
            "cot": self.cot,
            "id": self.id,
            "seed": seed,
            "cfg_scale": cfg_scale,
        }
        for key, other_name in (("style", "tags"), ("abc", "abc_path")):
            if flags[key] is not None:
                keys.pop(other_name, None)
        keys |= {key: value for key, value in flags.items() if value is not None}

        config = DEFAULT_CONFIG.updated(read_json(self.config) if self.config else {})
        config = config.updated({} if self.ode_steps is None else {"ode_steps": self.ode_steps})
        return parse_request(keys, self.request.parent if self.request else Path(), config)


def generate_song(
    model: str, flags: SongFlags, options: LoadOptions, settings: Settings, cfg_scale: float | None
) -> None:
    """Weights load only once the request, the model's files and the output folder have all been found good."""
    refuse_text_settings(settings)
    request = flags.song_request(settings.seed, cfg_scale)
    if model == DEFAULT_MODEL:  # Not worth a download.
        refuse_songs(model)

    began = time.perf_counter()
    source = SongSource(open_folder(model), options, flags.vae)
    song = source.begin(request, settings.draw, audio=flags.stage == "audio")
    with claimed_folder(flags.output.expanduser() / request.id, flags.format, song, resume=flags.resume) as folder:
        if len(song.finished) <= STAGES.index(flags.stage):
            loaded = load_song_source(source, began)
            try:
                loaded.complete(
                    song, folder, last_stage=flags.stage, capture_sampling=settings.capture_sampling, quiet=flags.quiet
                )
            except KeyboardInterrupt:
                note(f"Stopped. The finished stages are in {folder.path}; add --resume to go on from them.")
                raise
    _report(folder)


def _report(folder: SongFolder) -> None:
    record = folder.record
    for stage, what in (("abc", "score"), ("semantic", "song")):
        if record["truncated"].get(stage):
            note(f"warning: the {what} was cut off at {stage}_sampling.max_tokens, before the model ended it.")
    paths = {"output": str(folder.path), "audio": str(folder.audio_path) if record["status"] == "complete" else None}
    print_json(paths | {key: record[key] for key in ("status", "audio_seconds", "truncated", "timing", "runtime")})
