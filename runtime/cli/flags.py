"""Flags that several commands share. Those of loading and sampling are derived from the options' declarations."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any, TypeVar

from typer import Option

from orbitquant.errors import InputError
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.support.declarations import Offered, Options
from orbitquant.runtime.support.options import LoadOptions, Settings

Command = Callable[..., None]
Group = TypeVar("Group")
_PANELS: dict[type[Options], str] = {LoadOptions: "Loading", Settings: "Sampling"}


def declared_flag(options: type[Options], name: str, panel: str | None = None) -> Any:
    """Typer's description of an option's flag."""
    declaration = dict(options.declarations())[name]
    panel = panel or ("A/B switches" if declaration.is_ab_switch else _PANELS[options])
    return Option(*filter(None, [declaration.flag]), help=declaration.help, rich_help_panel=panel)


ModelName = Annotated[str, Option("--model", help="A model's folder or Hugging Face id.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
Rows = Annotated[int, Option(min=1, max=MAX_DECODE_ROWS, help="Requests that share a step.")]
Device = Annotated[str, declared_flag(LoadOptions, "device")]
Threads = Annotated[int | None, declared_flag(LoadOptions, "threads")]


def _with_declared_flags(options: type[Options]) -> Callable[[Callable[..., Group]], Callable[..., Group]]:
    """Shows Typer a flag for each option that a function takes through its **keywords."""

    def decorate(group: Callable[..., Group]) -> Callable[..., Group]:
        *own, _ = inspect.signature(group).parameters.values()
        types, derived = {each.name: each.type for each in fields(options)}, []
        for name, declaration in options.declarations(Offered.FLAG):
            if name not in [parameter.name for parameter in own]:
                annotation: Any = Annotated[declaration.flag_type or types[name], declared_flag(options, name)]
                default = getattr(options, name)
                default = None if default == () else default
                derived.append(
                    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
                )
        group.__signature__ = inspect.Signature([*own, *derived])  # type: ignore[attr-defined]
        return group

    return decorate


def _profile_flag(name: str, help: str) -> Any:
    return Option(name, help=help, rich_help_panel=_PANELS[LoadOptions])


@_with_declared_flags(LoadOptions)
def load_flags(
    fast: Annotated[bool, _profile_flag("--fast", "Reserve the cache early, and queue steps ahead (default).")] = False,
    memory: Annotated[bool, _profile_flag("--memory", "Grow the cache late, and keep nothing spare.")] = False,
    profile: Annotated[str | None, declared_flag(LoadOptions, "profile")] = None,
    **declared: Any,
) -> LoadOptions:
    profiles = {name for name, asked in (("fast", fast), ("memory", memory), (profile, profile)) if name and asked}
    if len(profiles) > 1:
        raise InputError(f"the profiles {' and '.join(sorted(profiles))} exclude each other. Choose one.")
    return LoadOptions(profile=next(iter(profiles), LoadOptions.profile), **declared)


@_with_declared_flags(Settings)
def sampling_flags(**declared: Any) -> Settings:
    given = {name: value for name, value in declared.items() if value is not None}
    for name, declaration in Settings.declarations():
        if declaration.read_flag and name in given:
            given[name] = declaration.read_flag(given[name])
    return Settings(**given)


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
