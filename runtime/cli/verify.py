"""`orbitquant verify`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from orbitquant.files import read_passage
from orbitquant.runtime.cli.flags import AsJson, ModelName, load_flags, with_flags
from orbitquant.runtime.cli.output import print_json, print_table
from orbitquant.runtime.support.checks import check_number
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.support.torch_state import long_torch_job
from orbitquant.runtime.verify import receipt as checks
from orbitquant.runtime.verify.cases import CaseResult


@with_flags(options=load_flags)
def verify(
    options: LoadOptions,
    model: ModelName,
    against: Annotated[str | None, Option(help="The unquantized source. By default the one it was made from.")] = None,
    text_file: Annotated[Path | None, Option(help="UTF-8 text to measure on, not the source's own.")] = None,
    max_kl: Annotated[float | None, Option(help="Fail above this mean KL. The default suits the recipe.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare a model, on its real decode path, with its source in float32. Exits with 1 if it fails."""
    if max_kl is not None:
        check_number("max_kl", max_kl, 0, 1000)
    text = read_passage(text_file) if text_file else None
    with long_torch_job(options.threads):
        receipt = checks.verify(model, against, text, options, max_kl)
    if as_json:
        print_json(asdict(receipt))
    else:
        _print_receipt(receipt)
    raise Exit(0 if receipt.passed else 1)


def _print_receipt(receipt: checks.Receipt) -> None:
    if receipt.model:
        names = {"model": receipt.model["name"], "source": receipt.source["name"]}
        print_table("Setup", (), (names | receipt.arithmetic).items())
    if receipt.worst_tensor:
        print_table("Tensor furthest from its source", (), receipt.worst_tensor.items())
    if receipt.text:
        print_table("Text", (), [("origin", receipt.text_origin), *asdict(receipt.text).items()])
    if receipt.acoustics:
        print_table("Acoustic stage", (), asdict(receipt.acoustics).items())
    if receipt.cases:
        columns = [_case_column(case) for case in receipt.cases.values()]
        print_table("Prompts", ("", *receipt.cases), ((key, *(c[key] for c in columns)) for key in columns[0]))
    print("This does not establish:", *receipt.does_not_establish, sep="\n  ")
    print("PASSED" if receipt.passed else "FAILED", *receipt.failures, sep="\n  ")


def _case_column(case: CaseResult) -> dict[str, object]:
    return asdict(case) | {
        "steps": len(case.steps),
        "  with a decision bound above zero": sum(step.bound > 0 for step in case.steps),
        "  within the strict tolerance": sum(step.within_strict_tolerance for step in case.steps),
    }
