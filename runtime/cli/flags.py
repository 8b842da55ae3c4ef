"""Groups of flags that several commands share. A group is a function from its flags to one value."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from typer import Option

from orbitquant.errors import InputError
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.text.prompts import Settings

Command = Callable[..., None]


def _in_panel(panel: str) -> Callable[..., Any]:
    return lambda help, *names, **details: Option(*names, help=help, rich_help_panel=panel, **details)


_loading, _sampling, _switch = map(_in_panel, ("Loading", "Sampling", "A/B switches"))

ModelName = Annotated[str, Option("--model", help="A model's folder or Hugging Face id.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
Device = Annotated[str, _loading("auto, cpu, cuda or cuda:N.")]
Threads = Annotated[int | None, _loading("CPU threads. By default one per core that the process may use.")]


def load_flags(
    fast: Annotated[bool, _loading("Allocate the whole cache and queue steps ahead (default).", "--fast")] = False,
    memory: Annotated[bool, _loading("Grow the cache as needed, and keep nothing spare.", "--memory")] = False,
    profile: Annotated[str | None, _loading("fast or memory.")] = None,
    recipe: Annotated[str | None, _loading("w4a8 (default), w4a4, w8 or none.")] = None,
    calibration: Annotated[str, _loading("none, quick or full, for a model quantized on first use.")] = "quick",
    kv: Annotated[str, _loading("The cache's type: bf16 or int8.")] = "bf16",
    attention: Annotated[str, _loading("ordered, or subwarp with --kv int8.")] = "ordered",
    device: Device = "auto",
    backend: Annotated[str, _loading("auto, native (refuse rather than fall back) or torch.")] = "auto",
    dtype: Annotated[str, _loading("bf16, or fp32 on the torch back end.")] = "bf16",
    max_length: Annotated[int | None, _loading("The most tokens of prompt and output together.")] = None,
    threads: Threads = None,
    graph: Annotated[bool, _switch("Replay the step as one graph.")] = True,
    fuse_rms_quant: Annotated[bool, _switch("Normalize, rotate and quantize in one pass.")] = True,
    full_head: Annotated[
        bool | None, _switch("Score every token exactly, or only the best candidates.", "--full-head/--selected-head")
    ] = None,
) -> LoadOptions:
    profiles = {name for name, asked in (("fast", fast), ("memory", memory), (profile, profile)) if name and asked}
    if len(profiles) > 1:
        raise InputError(f"the profiles {' and '.join(sorted(profiles))} exclude each other. Choose one.")
    return LoadOptions(
        profile=next(iter(profiles), "fast"),
        recipe=recipe,
        calibration=calibration,
        kv=kv,
        attention=attention,
        device=device,
        backend=backend,
        dtype=dtype,
        max_length=max_length,
        threads=threads,
        graph=graph,
        fuse_rms_quant=fuse_rms_quant,
        full_head=full_head,
    )


def sampling_flags(
    max_new_tokens: Annotated[int, _sampling("Stop after so many tokens.")] = 256,
    seed: Annotated[int | None, _sampling("Makes the output repeatable.")] = None,
    temperature: Annotated[float | None, _sampling("0 always takes the best token.")] = None,
    top_k: Annotated[int | None, _sampling("Keep the best so many tokens; 0 keeps all.")] = None,
    top_p: Annotated[float | None, _sampling("Keep the best tokens that hold this share of the mass.")] = None,
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the best one's chance.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Above 1, discourages tokens seen before.")] = None,
    stop: Annotated[list[str] | None, _sampling("End before this text. May be given several times.")] = None,
    ignore_eos: Annotated[bool, _sampling("Go on past the model's end token.", "--ignore-eos")] = False,
    draw: Annotated[str, _sampling("philox, or torch for the tokens that Transformers draws.")] = "philox",
    captured_sampling: Annotated[bool, _switch("Sample inside the graph.")] = True,
) -> Settings:
    return Settings(
        max_new_tokens,
        seed,
        draw=draw,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        stop=stop or (),
        ignore_eos=ignore_eos,
        capture_sampling=captured_sampling,
    )


def with_flags(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Show Typer each group's flags in place of the command's parameter of that name."""

    def decorate(command: Command) -> Command:
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @wraps(command)
        def run(**given: object) -> None:
            values = {name: group(**{flag: given.pop(flag) for flag in flags[name]}) for name, group in groups.items()}
            command(**given, **values)

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name not in groups]
        shared = [parameter for parameters in flags.values() for parameter in parameters.values()]
        signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in own + shared])
        run.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        run.__signature__ = signature  # type: ignore[attr-defined]
        return run

    return decorate
