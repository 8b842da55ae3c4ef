"""Flags that several commands share. Those of loading and sampling are derived from the options' declarations.

Typer makes a flag of each parameter in a command's signature. A flag group is a function whose parameters are flags,
and which turns their values into one object. `with_flags` adds such groups to a command.
"""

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
Built = TypeVar("Built")
_PANELS: dict[type[Options], str] = {LoadOptions: "Loading", Settings: "Sampling"}


def declared_flag(options: type[Options], name: str, panel: str | None = None) -> Any:
    """Typer's description of an option's flag."""
    declaration = dict(options.declarations())[name]
    if panel is None:
        panel = "A/B switches" if declaration.is_ab_switch else _PANELS[options]
    names = [declaration.flag] if declaration.flag else []  # Without one, Typer derives it from the parameter.
    return Option(*names, help=declaration.help, rich_help_panel=panel)


ModelName = Annotated[str, Option("--model", "-m", help="A model's folder or Hugging Face id.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
Rows = Annotated[int, Option(min=1, max=MAX_DECODE_ROWS, help="Requests that share a step.")]
Device = Annotated[str, declared_flag(LoadOptions, "device")]
Threads = Annotated[int | None, declared_flag(LoadOptions, "threads")]


def _declared_parameter(options: type[Options], name: str) -> inspect.Parameter:
    """The parameter from which Typer makes an option's flag."""
    declaration = dict(options.declarations())[name]
    field_types = {field.name: field.type for field in fields(options)}
    annotation: Any = Annotated[declaration.flag_type or field_types[name], declared_flag(options, name)]
    default = getattr(options, name)
    if default == ():  # A flag that may be repeated is None while it is not given.
        default = None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _with_declared_flags(options: type[Options]) -> Callable[[Callable[..., Built]], Callable[..., Built]]:
    """Shows Typer a flag for each option that a function takes through its **keywords."""

    def decorate(group: Callable[..., Built]) -> Callable[..., Built]:
        *own, _keywords = inspect.signature(group).parameters.values()
        own_names = {parameter.name for parameter in own}
        declared = [name for name, _ in options.declarations(Offered.FLAG)]
        derived = [_declared_parameter(options, name) for name in declared if name not in own_names]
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
    """The flag group for loading a model."""
    profiles = {profile} if profile else set()
    if fast:
        profiles.add("fast")
    if memory:
        profiles.add("memory")
    if len(profiles) > 1:
        raise InputError(f"the profiles {' and '.join(sorted(profiles))} exclude each other. Choose one.")
    return LoadOptions(profile=next(iter(profiles), LoadOptions.profile), **declared)


@_with_declared_flags(Settings)
def sampling_flags(**declared: Any) -> Settings:
    """The flag group for sampling."""
    given = {name: value for name, value in declared.items() if value is not None}
    for name, declaration in Settings.declarations():
        if declaration.read_flag and name in given:
            given[name] = declaration.read_flag(given[name])
    return Settings(**given)


def with_flags(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Shows Typer each group's flags in place of the command's parameter of that name, which gets the group's result."""

    def decorate(command: Command) -> Command:
        flags_by_group = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @wraps(command)
        def run(**arguments: object) -> None:
            built = {}
            for name, group in groups.items():
                values = {flag: arguments.pop(flag) for flag in flags_by_group[name]}
                built[name] = group(**values)
            command(**arguments, **built)

        parameters = [own for own in inspect.signature(command).parameters.values() if own.name not in groups]
        for flags in flags_by_group.values():
            parameters += flags.values()
        # Only keyword parameters may come in any order, with and without defaults.
        signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters])
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__signature__ = signature  # type: ignore[attr-defined]
        return run

    return decorate
