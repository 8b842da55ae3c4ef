"""Tells whether a stored result is what a task would give now: a hash of all that decides it, and of nothing else."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from orbitquant.runtime.batch.tasks import Task, TextRequest
from orbitquant.runtime.embed.body import EmbeddingBody
from orbitquant.runtime.load import planned_cache_type
from orbitquant.runtime.store.sources import open_model
from orbitquant.runtime.support.checks import check_stop_strings
from orbitquant.runtime.support.declarations import Declaration
from orbitquant.runtime.support.options import LoadOptions, Settings
from orbitquant.runtime.support.structure_checks import read_biases
from orbitquant.runtime.text.chat.data_urls import InlineImage
from orbitquant.runtime.text.images import has_images
from orbitquant.runtime.text.prompts import Prompter

if TYPE_CHECKING:
    from orbitquant.runtime.song.request import SongRequest

# The attention schedule decides nothing, but stored fingerprints hold either one. New ones hold the first.
ATTENTION_SCHEDULES = ("ordered", "subwarp")
# The token limit that a fingerprint leaves out. It was the default when the first results were stored.
UNSTATED_TOKEN_LIMIT = 256
_UNUSED_WHEN_GREEDY = ("top_k", "top_p", "min_p", "seed", "draw")


@dataclass(frozen=True)
class ModelFacts:
    """What a result depends on of a model. A Ray worker sends these to its driver, which may not have the folder."""

    identity: dict[str, Any]  # Its files' digests, recipe and calibration.
    default_recipe: str
    has_adapter: bool
    context: int  # The model's own number of positions.
    kv: str | None  # The type of the cache, with its default filled in. An encoder has none.
    has_template: bool = False
    sampling_defaults: dict[str, Any] | None = None
    vae_digests: list[str] | None = None
    image_configs: dict[str, Any] | None = None  # If it can see.


def describe_model(name: str, options: LoadOptions, embeds: bool | None = None) -> ModelFacts:
    """Finds a model's facts without loading its weights. `embeds` is as for `open_model`."""
    folder = open_model(name, options, embeds=embeds)
    facts = ModelFacts(
        identity=folder.identity(options),
        default_recipe=folder.identity(replace(options, recipe=None))["recipe"],
        has_adapter=folder.adapter is not None,
        context=folder.architecture.context,
        kv=None if folder.architecture.is_encoder else planned_cache_type(folder, options),
    )
    if folder.embeds:
        return facts
    if folder.makes_songs:
        from orbitquant.runtime.song.source import SongSource

        return replace(facts, vae_digests=sorted(SongSource(folder, options).vae.digests().values()))
    prompter = Prompter(folder)
    defaults = asdict(prompter.defaults.sampling(Settings()))
    if folder.blindness is None:
        facts = replace(facts, image_configs=asdict(folder.image_configs))
    return replace(facts, has_template=prompter.require_tokenizer().has_template, sampling_defaults=defaults)


@dataclass(frozen=True)
class Run:
    """One run of a batch: its model, and the flags that are not part of its requests."""

    model: str
    facts: ModelFacts
    options: LoadOptions
    audio_format: str
    song_draw: str = "philox"

    def fingerprint(self, task: Task, attention: str = ATTENTION_SCHEDULES[0]) -> str:
        """The hash of the model, the arithmetic and the request, which is stored with the task's result."""
        if isinstance(task.request, TextRequest):
            prompt, settings = task.request.for_model(has_template=self.facts.has_template)
            asked = {"prompt": prompt, **deciding_settings(settings, self.facts.sampling_defaults)}
            if has_images(prompt):
                asked["image_configs"] = self.facts.image_configs
        elif isinstance(task.request, EmbeddingBody):
            asked = asdict(task.request)
        else:
            asked = self._what_decides_song(task.request)
        arithmetic = {"kv": self.facts.kv, "attention": attention, "dtype": self.options.dtype}
        return digest([self.facts.identity, arithmetic, asked])

    def _what_decides_song(self, request: "SongRequest") -> dict[str, Any]:
        return {
            "style": request.style,
            "lyrics": request.lyrics,
            "cot": request.cot,
            "seed": request.seed,
            "abc": request.abc,
            "guidance": request.guidance,
            "abc_sampling": asdict(request.config.abc) if request.samples_score else None,
            "semantic_sampling": asdict(request.config.semantic),
            "ode_steps": request.config.ode_steps,
            "draw": self.song_draw,
            "vae": self.facts.vae_digests,
            "format": self.audio_format,
        }

    def with_other_cache(self) -> "Run":
        """The same run, but with the other type of cache."""
        return replace(self, facts=replace(self.facts, kv="bf16" if self.facts.kv == "int8" else "int8"))

    def length_agrees(self, request: TextRequest, record: Mapping[str, Any]) -> bool:
        """Whether this run's max_length would end the text where the record ends.

        It is not in the fingerprint, since it has no effect on a text that ends before reaching it. Without the
        flag the limit is the model's own, because a worker refuses a text that its free memory would cut shorter.
        """
        limit = self.options.max_length or self.facts.context
        if record.get("max_length") == limit:
            return True
        positions = positions_taken(record)
        reached_token_limit = request.settings.reaches_token_limit(len(record["token_ids"]))
        was_cut = record["finish_reason"] == "length" and not reached_token_limit
        # A record without `positions` does not show how much room a longer negative prompt took.
        is_exact = "positions" in record or request.settings.cfg_scale == 1
        if was_cut and is_exact:
            return positions == limit
        return positions <= limit


def positions_taken(record: Mapping[str, Any]) -> int:
    """How much of the context a stored text took."""
    return int(record.get("positions", record["prompt_tokens"] + len(record["token_ids"])))


def deciding_settings(settings: Settings, model_defaults: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings that affect a text, with the model's defaults filled in, each in one spelling.

    Those at their usual values are left out, so that declaring a new setting changes no fingerprint.
    """
    values = vars(settings) | settings.sampling_values(model_defaults)
    values["stop"] = tuple(sorted(set(check_stop_strings("stop", settings.stop))))
    values["logit_bias"] = sorted(read_biases("logit_bias", settings.logit_bias or {}).items()) or None
    for name in ("json_schema", "tools", "template_kwargs"):  # The order of their keys counts, so they become text.
        if values[name] is not None:
            values[name] = json.dumps(values[name])

    unused = _unused_settings(settings, is_greedy=values["temperature"] == 0)
    deciding = {}
    for name, declaration in settings.declarations():
        if name in unused or declaration.is_ab_switch:
            continue
        value = values[name]
        if value == _unstated_value(settings, name, declaration):
            continue
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        deciding[name] = value
    return deciding


def _unused_settings(settings: Settings, *, is_greedy: bool) -> list[str]:
    """The names of the settings that others leave without an effect."""
    unused: list[str] = []
    if is_greedy:
        unused += _UNUSED_WHEN_GREEDY
    if settings.cfg_scale == 1:
        unused.append("negative_prompt")
    if settings.json_schema is None:
        unused.append("strict_schema")
    return unused


def _unstated_value(settings: Settings, name: str, declaration: Declaration) -> object:
    """The value of a setting that a fingerprint leaves out."""
    if name == "max_new_tokens":
        return UNSTATED_TOKEN_LIMIT
    if declaration.usual is not None:
        return declaration.usual
    return getattr(type(settings), name)


def digest(content: object) -> str:
    """A short hash of JSON values and images, in which the order of keys does not count."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=_image_as_json).encode()).hexdigest()[:32]


def _image_as_json(part: object) -> dict[str, str]:
    if not isinstance(part, InlineImage):
        raise TypeError(f"a fingerprint cannot hold a {type(part).__name__}")
    return {"image": part.encoded}
