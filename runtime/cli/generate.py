"""`orbitquant generate`"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from orbitquant.errors import InputError
from orbitquant.files import read_text
from orbitquant.runtime.cli.flags import AsJson, ModelName, load_flags, sampling_flags, with_flags
from orbitquant.runtime.cli.output import note, print_json
from orbitquant.runtime.loading import load_model
from orbitquant.runtime.model import Stream
from orbitquant.runtime.options import DEFAULT_MODEL, LoadOptions
from orbitquant.runtime.prompts import Prompt, Settings
from orbitquant.runtime.reply import Result


@with_flags(options=load_flags, settings=sampling_flags)
def generate(
    options: LoadOptions,
    settings: Settings,
    model: ModelName = DEFAULT_MODEL,
    prompt: Annotated[str | None, Option(help="The user's turn, or with --raw the text to continue.")] = None,
    prompt_file: Annotated[Path | None, Option(help="Read the prompt from a UTF-8 file; - is standard input.")] = None,
    raw: Annotated[bool, Option("--raw", help="Leave out the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    negative_prompt: Annotated[str | None, Option(help="What guidance steers away from.")] = None,
    cfg_scale: Annotated[float, Option(help="The strength of guidance; 1 is none.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt, streaming the text."""
    if prompt_file is not None and prompt is None:
        prompt = read_text(prompt_file).strip("\n")
    elif prompt is None or prompt_file is not None:
        raise InputError("give either --prompt or --prompt-file.")
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw leaves out. Drop one of them.")
    settings = replace(settings, negative_prompt=negative_prompt, cfg_scale=cfg_scale)

    loaded = load_model(model, options)
    tokenizer = loaded.prompter.tokenizer
    chats = system is not None or (not raw and tokenizer is not None and tokenizer.has_template)

    def as_prompt(text: str) -> Prompt:
        opening = [] if system is None else [{"role": "system", "content": system}]
        return [*opening, {"role": "user", "content": text}] if chats else text

    if negative_prompt is not None:
        settings = replace(settings, negative_prompt=as_prompt(negative_prompt))
    stream = loaded.start(as_prompt(prompt), settings)
    if as_json:
        print_json(asdict(stream.finish()))
    else:
        note(speed_line(print_stream(stream)))


def print_stream(stream: Stream) -> Result:
    try:
        for piece in stream:
            print(piece, end="", flush=True)
    finally:
        stream.close()
        print(flush=True)
    return stream.finish()


def speed_line(result: Result) -> str:
    timing, cut = result.timing, ", cut off at the length limit" if result.finish_reason == "length" else ""
    return (
        f"{len(result.token_ids)} tokens at {timing.decode_tokens_per_s:.1f}/s{cut}; "
        f"prompt of {result.prompt_tokens} at {timing.prefill_tokens_per_s:.0f}/s; {result.backend}, seed {result.seed}"
    )
