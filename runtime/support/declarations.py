"""How an option is declared: once, as a dataclass field. Keywords, flags and JSON keys are all derived from that."""

import difflib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from functools import partial, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from orbitquant.errors import KeywordError
from orbitquant.runtime.support.checks import MAX_COUNT, check_choice, check_integer, check_number, check_switch

Check = Callable[[str, Any], object]  # Given an option's name and value, raises InputError if the value is bad.
Keywords = ParamSpec("Keywords")
Owner = TypeVar("Owner")
Argument = TypeVar("Argument")
Returned = TypeVar("Returned")
Declared = TypeVar("Declared", bound="Options")

# What other libraries call our keywords.
_USUAL_NAMES = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_length", "n_predict"), "max_new_tokens"),
    **dict.fromkeys(("n_ctx", "max_model_len"), "max_length"),
    "messages": "prompt",
    "stop_strings": "stop",
    "do_sample": "temperature",
    "guidance_scale": "cfg_scale",
    "response_format": "json_schema",
    "chat_template_kwargs": "template_kwargs",
    "enable_thinking": "think",
    "top_logprobs": "logprobs",
}


class Offered(Flag):
    """Where an option can be given, besides as a Python keyword."""

    PYTHON_ONLY = 0
    FLAG = auto()  # Of every command that takes these options.
    BATCH = auto()  # A key of a batch file's lines.
    SERVER = auto()  # A key of a request's body.
    EVERYWHERE = FLAG | BATCH | SERVER


@dataclass(frozen=True)
class Declaration:
    help: str
    check: Check | None = None
    offered: Offered = Offered.FLAG
    flag: str | None = None  # If it is not the option's name, or a switch has no --no- form.
    flag_type: object = None  # If the keyword also takes what a command line cannot give.
    read_flag: Callable[[Path], object] | None = None  # If the flag names a file that holds the value.
    is_ab_switch: bool = False  # It changes the speed and not the result.
    usual: object = None  # What None means, if the model has no default of its own.


def option(default: Any, help: str, check: Check | None = None, **details: Any) -> Any:
    """A field of an Options class. `details` are further fields of its Declaration."""
    check = check or (check_switch if isinstance(default, bool) else None)
    return field(default=default, metadata={"declaration": Declaration(help, check, **details)})


def one_of(*choices: object) -> Check:
    return partial(check_choice, choices=choices)


def integer(least: int, most: int = MAX_COUNT) -> Check:
    return partial(check_integer, least=least, most=most)


def number(least: float, most: float, *, above: bool = False) -> Check:
    return partial(check_number, least=least, most=most, above=above)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. Making one checks every value that is not a default."""

    def __post_init__(self) -> None:
        for name, declaration in self.declarations():
            if declaration.check and (value := getattr(self, name)) is not getattr(type(self), name):
                declaration.check(name, value)

    @classmethod
    def declarations(cls, offered: Offered = Offered.PYTHON_ONLY) -> Iterator[tuple[str, Declaration]]:
        """The names and declarations of the options that are offered in that way; by default of all."""
        for each in fields(cls):
            if offered in (declaration := each.metadata["declaration"]).offered:
                yield each.name, declaration


def function_with_keywords(
    options: Callable[Keywords, Declared],
) -> Callable[[Callable[[Argument, Declared], Returned]], Callable[Concatenate[Argument, Keywords], Returned]]:
    """Replaces a function's last parameter, an Options, by a keyword for each option. `help` and mypy see them."""
    return partial(_spread_keywords, options)


def method_with_keywords(
    options: Callable[Keywords, Declared],
) -> Callable[
    [Callable[[Owner, Argument, Declared], Returned]], Callable[Concatenate[Owner, Argument, Keywords], Returned]
]:
    """The same for a method."""
    return partial(_spread_keywords, options)


def _spread_keywords(options: Callable[..., Options], function: Callable[..., Any]) -> Callable[..., Any]:
    declarations, signature = dict(cast(type[Options], options).declarations()), inspect.signature(function)
    *leading, last = signature.parameters.values()

    @wraps(function)
    def call(*arguments: object, **keywords: object) -> Any:
        given = {name: keywords.pop(name) for name in declarations if name in keywords}
        for unknown in keywords.keys() - {parameter.name for parameter in leading}:
            raise KeywordError(_advice(function.__name__, unknown, [parameter.name for parameter in parameters]))
        return function(*arguments, **keywords, **{last.name: options(**given)})

    parameters = [*leading, *inspect.signature(options).parameters.values()]
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    listing = "\n".join(f"{name}: {declaration.help}" for name, declaration in declarations.items())
    call.__doc__ = f"{inspect.getdoc(function)}\n\nKeywords:\n{textwrap.indent(listing, '    ')}"
    return call


def _advice(function: str, unknown: str, known: list[str]) -> str:
    if unknown == "stream":
        return f"{function} takes no keyword 'stream'. Call stream(...) for the text in pieces."
    meant = [name for name in known if name == _USUAL_NAMES.get(unknown)] or difflib.get_close_matches(unknown, known)
    way_out = f"Call {function}(..., {meant[0]}=...)." if meant else f"help({function}) lists those that it takes."
    return f"{function} takes no keyword {unknown!r}. {way_out}"
