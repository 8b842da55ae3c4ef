"""Lists the commands, and reports any error that a user can cause in one line and an exit status.

Each command imports torch and the runtime only once it runs, so that help and usage errors come at once.
"""

import sys
import warnings
from typing import Annotated, Any

import typer

import orbitquant
from orbitquant.errors import InputError, NumericalError, one_line
from orbitquant.runtime.cli.batch import batch
from orbitquant.runtime.cli.cache import list_models, pull, remove_model, show_prompts
from orbitquant.runtime.cli.chat import chat
from orbitquant.runtime.cli.doctor import doctor
from orbitquant.runtime.cli.generate import generate
from orbitquant.runtime.cli.output import note
from orbitquant.runtime.cli.quantize import quantize
from orbitquant.runtime.cli.serve import serve
from orbitquant.runtime.cli.verify import verify

# Typer exports the base class of its errors under a name of its own only in recent versions.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["--help", "-h"]}
)
for command in (generate, chat, serve, batch, quantize, verify, doctor, pull):
    app.command()(command)
app.command("list")(list_models)
app.command("rm")(remove_model)
app.command("cache")(show_prompts)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"orbitquant {orbitquant.__version__}")
        raise typer.Exit


@app.callback()
def _common_flags(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Run 4-bit language and song models."""


def run(arguments: list[str]) -> int:
    """Runs a command and returns its exit status: 0, 1 for a failure, 2 for a user's mistake, 130 after Ctrl-C."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            status = app(arguments or ["--help"], prog_name="orbitquant", standalone_mode=False) or 0
            print(end="", flush=True)  # An output that cannot be written is reported below.
            return status
        except _UsageError as error:
            return _complain(f"{error.format_message()} See --help.", 2)
        except InputError as error:
            return _complain(str(error), 2)
        except NumericalError as error:
            return _complain(str(error), 1)
        except BrokenPipeError:  # The reader has seen enough.
            return 1
        except OSError as error:
            what = f"cannot use {error.filename}" if error.filename else "cannot write the output"
            return _complain(f"{what}: {error.strerror or one_line(error)}. Check the free space and rights.", 1)
        except (MemoryError, _torch_memory_error()) as error:
            return _complain(
                f"out of memory ({one_line(error)}). Try --memory, a shorter prompt or a smaller model.", 1
            )
        except (KeyboardInterrupt, typer.Abort):
            return 130


def _torch_memory_error() -> type[BaseException]:
    """Torch's error for a full device. If no command has imported torch, it is not imported just for this."""
    return getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    note(f"warning: {' '.join(str(message).split())}")


def _complain(message: str, status: int) -> int:
    note(f"error: {' '.join(message.splitlines())}")
    return status
