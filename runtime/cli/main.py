"""The entry point, which turns whatever a user can cause into one line and an exit status."""

import io
import os
import sys
import warnings
from typing import Any, NoReturn

import torch
import typer

from orbitquant.errors import InputError, NumericalError, one_line
from orbitquant.runtime.cli.batch import batch
from orbitquant.runtime.cli.chat import chat
from orbitquant.runtime.cli.doctor import doctor
from orbitquant.runtime.cli.generate import generate
from orbitquant.runtime.cli.output import note
from orbitquant.runtime.cli.quantize import quantize
from orbitquant.runtime.cli.serve import serve
from orbitquant.runtime.cli.verify import verify

# Typer exports the base class of its errors under a name of its own only in recent versions.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(help="Run 4-bit language and song models.", add_completion=False, pretty_exceptions_enable=False)
for command in (generate, chat, serve, batch, quantize, verify, doctor):
    app.command()(command)


def run(arguments: list[str]) -> int:
    """Runs a command and returns its exit status: 0, 1 for a failure, 2 for a user's mistake, 130 after Ctrl-C."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {' '.join(str(message).split())}")
        try:
            return app(arguments or ["--help"], prog_name="orbitquant", standalone_mode=False) or 0
        except _UsageError as error:
            return _complain(f"{error.format_message()} See --help.", 2)
        except InputError as error:
            return _complain(str(error), 2)
        except NumericalError as error:
            return _complain(str(error), 1)
        except (MemoryError, torch.OutOfMemoryError) as error:
            return _complain(f"out of memory ({one_line(error)}). Try --memory, --kv int8 or a smaller model.", 1)
        except (KeyboardInterrupt, typer.Abort):
            return 130


def _complain(message: str, status: int) -> int:
    note(f"error: {' '.join(message.splitlines())}")
    return status


def main() -> NoReturn:
    # Transformers' warnings concern its own forward pass, which is never run here.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))
