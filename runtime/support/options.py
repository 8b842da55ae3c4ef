"""Every option of loading and of generating text, with its range and its help. docs/reference.md lists them too."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from orbitquant.errors import InputError
from orbitquant.files import read_json, read_text
from orbitquant.runtime.support.checks import check_choice, check_stop_strings, check_switch, check_text
from orbitquant.runtime.support.declarations import Offered, Options, integer, number, one_of, option
from orbitquant.runtime.support.structure_checks import (
    Json,
    as_json_schema,
    check_grammar_text,
    check_json_object,
    check_tools,
    read_biases,
    read_tool_choice,
)

if TYPE_CHECKING:  # The command's help is made from this module, and must not wait for torch.
    import torch

    from orbitquant.kernels.backend import Backend

RECIPES = ("w4a8", "w4a4", "w8", "none")
DEFAULT_RECIPE = "w4a8"
DEFAULT_BITS = 4.5  # The mean width of a calibrated model's layers.
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_THREADS = 256
MAX_LOGPROBS = 20
AUDIO_FORMATS = ("flac", "wav")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # Of reasoning, from the least to the most.

Messages = Sequence[Mapping[str, Any]]
PromptInput = Union[str, Messages, Sequence[int], "torch.Tensor"]

# Shorthands for the kinds of option that recur below.
_ab_switch = partial(option, is_ab_switch=True)
_everywhere = partial(option, offered=Offered.EVERYWHERE)
_in_json = partial(option, offered=Offered.BATCH | Offered.SERVER)


def default_bits(calibration: str) -> float:
    """The mean width of the layers' codes. Without calibration nothing tells which matrices deserve more than 4."""
    return 4 if calibration == "none" else DEFAULT_BITS


def _check_device(name: str, value: object) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", str(value)):
        raise InputError(f"{name} is {value!r}; it must be auto, cpu, cuda or cuda:N.")


def _check_backend(name: str, value: object) -> None:
    from orbitquant.kernels.backend import Backend

    if not isinstance(value, Backend):  # Tests and benchmarks pass their own.
        check_choice(name, value, ("auto", "native", "torch"))


def _check_name(name: str, value: object) -> None:
    if not isinstance(value, Path) and not check_text(name, value):
        raise InputError(f"{name} is empty. Name one, or leave it out.")


def _check_generator(name: str, value: object) -> None:
    import torch

    if not isinstance(value, torch.Generator):
        raise InputError("give either a seed or a torch.Generator.")


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Options):
    """How a model is to be run. All of it is checked before any weights are read."""

    revision: str | None = option(None, "A branch, tag or commit of a model on the hub.", _check_name)
    adapter: str | Path | None = option(
        None, "A LoRA adapter's folder or hub id, to merge into the model.", _check_name, flag_type=str | None
    )
    profile: str = option("fast", "fast, or memory to keep nothing spare.", one_of("fast", "memory"))
    recipe: str | None = option(None, "w4a8 (default), w4a4, w8 or none.", one_of(*RECIPES))
    calibration: str = option(
        "quick", "none, quick or full, for a model quantized on first use.", one_of("none", "quick", "full")
    )
    kv: str | None = option(
        None,
        "The cache's type: int8 (default for quantized weights on native kernels) or bf16.",
        one_of("bf16", "int8"),
    )
    attention: str = option(
        "ordered", "The CUDA schedule: ordered, or subwarp with an int8 cache.", one_of("ordered", "subwarp")
    )
    device: str = option("auto", "auto, cpu, cuda or cuda:N.", _check_device)
    backend: "str | Backend" = option(
        "auto", "auto, native (refuse rather than fall back) or torch.", _check_backend, flag_type=str
    )
    dtype: str = option("bf16", "bf16, or fp32 on the torch back end.", one_of("bf16", "fp32"))
    max_length: int | None = option(None, "The most tokens of prompt and output together.", integer(2))
    threads: int | None = option(
        None, "CPU threads. By default one per usable core, up to 16.", integer(1, MAX_THREADS)
    )
    prompt_cache: bool = _ab_switch(True, "Reuse what earlier requests computed of a prompt.")
    disk_cache: float = option(
        0.0, "GB of computed prompts to keep on disk, for later runs. They reveal what was written.", number(0, 1e6)
    )
    speculation: bool = _ab_switch(True, "Check draft tokens in a step's spare rows.")
    draft_model: str | Path | None = option(
        None,
        "A smaller model with the same vocabulary, or a Gemma 4 assistant, to draft tokens.",
        _check_name,
        flag_type=str | None,
    )
    graph: bool = _ab_switch(True, "Replay the step as one graph.")
    fuse_rms_quant: bool = _ab_switch(True, "Normalize, rotate and quantize in one pass.")
    full_head: bool | None = _ab_switch(
        None,
        "Score every token exactly, or only the best candidates.",
        check_switch,
        flag="--full-head/--selected-head",
    )
    vae: str | Path | None = option(
        None, "A song model's VAE: standard, legacy, a folder or a hub id.", offered=Offered.PYTHON_ONLY
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention == "subwarp" and self.kv == "bf16":
            raise InputError("subwarp attention reads only an INT8 cache. Add --kv int8, or use ordered attention.")
        if self.disk_cache and not self.prompt_cache:
            raise InputError("the disk cache is part of the prompt cache, which is turned off. Leave one of them out.")


@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    """The settings that a model's generation_config.json may give defaults for. Each is a field of the sampler."""

    temperature: float | None = _everywhere(None, "0 always takes the best token.", number(0, 1e6), usual=0.7)
    top_k: int | None = _everywhere(None, "Keep the best so many tokens; 0 or -1 keeps all.", integer(-1), usual=40)
    top_p: float | None = _everywhere(
        None, "Keep the best tokens that hold this share of the mass.", number(0, 1, above=True), usual=0.95
    )
    min_p: float | None = _everywhere(
        None, "Drop tokens below this share of the best one's chance.", number(0, 1), usual=0.0
    )
    repetition_penalty: float | None = _everywhere(
        None, "Above 1, discourages tokens seen before.", number(1e-6, 1e6), usual=1.0
    )

    def sampling_values(self, model_defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Each setting as it was given, or else as the model has it, or else at its usual value."""
        values: dict[str, Any] = {}
        for name, declaration in Sampling.declarations():
            candidates = getattr(self, name), (model_defaults or {}).get(name), declaration.usual
            values[name] = next(value for value in candidates if value is not None)
        if values["top_k"] == -1:
            values["top_k"] = 0
        return values


@dataclass(frozen=True, kw_only=True)
class Settings(Sampling):
    """How one text is to be generated."""

    max_new_tokens: int | None = option(
        None,
        "Stop after so many tokens. By default only the context limits a reply.",
        integer(1),
        offered=Offered.FLAG | Offered.BATCH,
    )
    seed: int | None = _everywhere(None, "Makes the output repeatable.", integer(0, 2**64 - 1))
    generator: "torch.Generator | None" = option(
        None, "Used instead of a seed.", _check_generator, offered=Offered.PYTHON_ONLY
    )
    draw: str = option("philox", "philox, or torch for the tokens that Transformers draws.", one_of("philox", "torch"))
    negative_prompt: PromptInput | None = option(None, "What guidance steers away from.", offered=Offered.BATCH)
    cfg_scale: float = option(1.0, "The strength of guidance; 1 is none.", number(0, 100), offered=Offered.BATCH)
    stop: str | Sequence[str] | None = _everywhere(
        (), "End before this text. Several may be given.", check_stop_strings, flag_type=list[str] | None
    )
    ignore_eos: bool = _everywhere(False, "Go on past the model's end token.", flag="--ignore-eos")
    presence_penalty: float = _everywhere(0.0, "Taken from the logit of each token drawn before.", number(-2, 2))
    frequency_penalty: float = _everywhere(0.0, "The same, once for each time that it was drawn.", number(-2, 2))
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = _in_json(
        None, "Numbers from -100 to 100, added to the logits of these ids.", read_biases
    )
    logprobs: int | None = option(
        None,
        "Report each token's log-probability, with so many alternatives.",
        integer(0, MAX_LOGPROBS),
        offered=Offered.BATCH,
    )
    json_schema: Any = _everywhere(  # A dict, once a pydantic class has been replaced by its schema.
        None, "A JSON schema that the answer must fit.", check_json_object, flag_type=Path | None, read_flag=read_json
    )
    strict_schema: bool = option(
        True, "Refuse a json_schema with a keyword that cannot be enforced, or else ignore it.", offered=Offered.BATCH
    )
    regex: str | None = _everywhere(None, "A regular expression that the whole answer must match.", check_grammar_text)
    grammar: str | None = _everywhere(
        None, "A Lark grammar for the answer.", check_grammar_text, flag_type=Path | None, read_flag=read_text
    )
    tools: Sequence[Json] | None = _in_json(
        None, "Functions and custom tools that the model may call, in OpenAI's form.", check_tools
    )
    tool_choice: str | Json = _in_json("auto", "auto, none, required, or one function in OpenAI's form.")
    parallel_tool_calls: bool = _in_json(True, "Let one reply hold several calls.")
    think: bool | None = option(
        None,
        "Have a reasoning model think first, or not. Its thinking is kept apart from the answer.",
        check_switch,
        offered=Offered.FLAG | Offered.BATCH,
        flag="--think/--no-think",
    )
    reasoning_effort: str | None = option(
        None,
        "How hard a reasoning model thinks: none, minimal, low, medium, high, xhigh or max.",
        one_of(*EFFORTS),
        offered=Offered.FLAG | Offered.BATCH,
    )
    template_kwargs: Json | None = option(
        None, "Further variables for the chat template.", check_json_object, offered=Offered.BATCH
    )
    continue_final_message: bool = _in_json(False, "Go on with the last message, which is the assistant's.")
    cache_salt: str | None = _in_json(
        None, "Share cached prompts only with requests that have the same salt.", check_text, is_ab_switch=True
    )
    capture_sampling: bool = _ab_switch(
        True, "Sample inside the graph.", flag="--captured-sampling/--no-captured-sampling"
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "json_schema", as_json_schema(self.json_schema))
        super().__post_init__()
        if self.generator is not None and self.seed is not None:
            raise InputError("give either a seed or a torch.Generator.")
        if self.cfg_scale != 1 and self.negative_prompt is None:
            raise InputError(f"cfg_scale is {self.cfg_scale}, but there is no negative prompt. Give one.")
        if len(self.answer_formats) > 1:
            raise InputError(f"{' and '.join(self.answer_formats)} exclude each other. Keep one of them.")
        read_tool_choice(self.tool_choice, list(self.tools or ()))

    def reaches_token_limit(self, tokens: int) -> bool:
        """Whether a reply of so many tokens has used up max_new_tokens."""
        return self.max_new_tokens is not None and tokens >= self.max_new_tokens

    @property
    def answer_formats(self) -> list[str]:
        """The names of the given options that constrain the answer."""
        return [name for name in ("json_schema", "regex", "grammar") if getattr(self, name) is not None]

    @property
    def chat_options(self) -> list[str]:
        """The names of the given options that only a chat can obey."""
        given = [name for name in ("tools", "continue_final_message") if getattr(self, name)]
        return given + [
            name for name in ("think", "reasoning_effort", "template_kwargs") if getattr(self, name) is not None
        ]
