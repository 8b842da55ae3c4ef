"""`orbitquant verify`"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from orbitquant.errors import InputError, escaped
from orbitquant.files import MAX_TEXT_BYTES, read_passage
from orbitquant.runtime.cli.flags import AsJson, ModelName, load_flags, with_flags
from orbitquant.runtime.cli.output import print_json, print_table
from orbitquant.runtime.support.checks import check_number
from orbitquant.runtime.support.options import LoadOptions

if TYPE_CHECKING:
    from orbitquant.runtime.verify.receipt import Check, Receipt


@with_flags(options=load_flags)
def verify(
    options: LoadOptions,
    model: ModelName,
    against: Annotated[str | None, Option(help="The unquantized source. By default the one it was made from.")] = None,
    text_file: Annotated[Path | None, Option(help="UTF-8 text to measure on, not the source's own.")] = None,
    text_tokens: Annotated[
        int | None, Option(min=0, help="How many of the file's tokens to measure on: 2048 by default, and 0 for all.")
    ] = None,
    max_kl: Annotated[float | None, Option(help="Fail above this mean KL. The default suits the recipe.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare a model, on its real decode path, with its source in float32. Exits with 1 if it fails."""
    if max_kl is not None:
        check_number("max_kl", max_kl, 0, 1000)
    if text_tokens is not None and text_file is None:
        raise InputError("--text-tokens counts the tokens of --text-file. Name a file, or leave it out.")
    text = read_passage(text_file) if text_file else None

    from orbitquant.runtime.support.torch_state import long_torch_job
    from orbitquant.runtime.verify import receipt as checks

    if text_tokens is None:
        text_tokens = checks.TEXT_TOKENS
    elif text_tokens == 0:
        text_tokens = MAX_TEXT_BYTES  # No file has more tokens than bytes.
    with long_torch_job(options.threads):
        receipt = checks.verify(model, against, text, options, max_kl, text_tokens)
    if as_json:
        print_json(asdict(receipt))
    else:
        _print_receipt(receipt)
    raise Exit(0 if receipt.passed else 1)


def _print_receipt(receipt: "Receipt") -> None:
    if receipt.checks:
        setup = receipt.arithmetic
        how = f"{setup['weights']} weights and {setup['cache']} cache, on {setup['backend']} ({setup['device']})"
        names = [("model", receipt.model["name"]), ("source", receipt.source["name"]), ("run with", how)]
        print_table("Compared", (), [*names, *(("fallback", cause) for cause in setup["fallbacks"])])
        print_table("Judged", ("", "measured", "limit", ""), map(_judged_row, receipt.checks))
    text = receipt.text
    if text:
        rows = {
            "the text": f"{text.tokens} tokens, {receipt.text_origin}",
            "tokens where both models' best is the same": f"{text.top1_agreement:.1%}",
            "perplexity, and the source's": f"{text.perplexity:.4g}, {text.source_perplexity:.4g}",
            "KL at the 99th percentile": f"{text.p99_kl:.3g}",
        }
        drafts = receipt.drafts
        if drafts:
            rows[f"draft tokens of {drafts.drafter} that hold"] = f"{drafts.share:.1%} of {drafts.checked}"
        print_table("For information (--json has more)", (), rows.items())
        print("This does not establish:", *receipt.does_not_establish, sep="\n  ")
    print("PASSED" if receipt.passed else "FAILED", *map(escaped, receipt.failures), sep="\n  ")


def _judged_row(check: "Check") -> tuple[str, ...]:
    measured = f"{check.value:.3g}"
    if check.error is not None:
        measured += f" ± {check.error:.2g}"
    verdict = "ok" if check.passed else "TOO HIGH"
    return check.name, measured, f"{check.limit:g}", verdict
