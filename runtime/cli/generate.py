"""`orbitquant generate`"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from orbitquant.errors import InputError
from orbitquant.runtime.cli.flags import AsJson, ModelName, declared_flag, load_flags, sampling_flags, with_flags
from orbitquant.runtime.cli.output import ThinkingPrinter, limit_flag, note, print_json, print_piece
from orbitquant.runtime.cli.prompt import gather_prompt
from orbitquant.runtime.cli.song_flags import SongFlags
from orbitquant.runtime.support.options import DEFAULT_MODEL, LoadOptions, Settings

if TYPE_CHECKING:
    from orbitquant.runtime.text.model import Stream
    from orbitquant.runtime.text.replies.reply import Result


@with_flags(options=load_flags, settings=sampling_flags, song=SongFlags)
def generate(
    options: LoadOptions,
    settings: Settings,
    song: SongFlags,
    question: Annotated[
        str | None, Argument(metavar="PROMPT", help="The prompt. Any text that is piped in follows it.")
    ] = None,
    model: ModelName = DEFAULT_MODEL,
    prompt: Annotated[str | None, Option(help="The user's turn, or with --raw the text to continue.")] = None,
    prompt_file: Annotated[Path | None, Option(help="Read the prompt from a UTF-8 file; - is standard input.")] = None,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An image to show before the prompt. Several may be given.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Leave out the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    negative_prompt: Annotated[str | None, declared_flag(Settings, "negative_prompt")] = None,
    cfg_scale: Annotated[float | None, declared_flag(Settings, "cfg_scale")] = None,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt, streaming the text. With a song model, make a song."""
    song_flags = song.given()
    if song_flags:
        text_flags = {
            "a prompt": question,
            "--prompt": prompt,
            "--prompt-file": prompt_file,
            "--image": image or None,
            "--system": system,
            "--negative-prompt": negative_prompt,
            "--raw": raw or None,
        }
        for flag, value in text_flags.items():
            if value is not None:
                raise InputError(f"{flag} is for text, and {song_flags[0]} for songs. Drop one of them.")
        from orbitquant.runtime.cli.song import generate_song

        generate_song(model, song, options, settings, cfg_scale)
        return
    prompt = gather_prompt(question, prompt, prompt_file)
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw leaves out. Drop one of them.")
    if raw and image:
        raise InputError("--image needs the chat template, which --raw leaves out. Drop one of them.")
    settings = replace(settings, negative_prompt=negative_prompt, cfg_scale=1.0 if cfg_scale is None else cfg_scale)

    from orbitquant.runtime.batch.tasks import TextRequest
    from orbitquant.runtime.load import load_text_model
    from orbitquant.runtime.vision.image import Image

    images = [Image.of_file(path, f"the image {path}") for path in image or ()]
    loaded = load_text_model(model, options)
    tokenizer = loaded.prompter.tokenizer
    has_template = tokenizer is not None and tokenizer.has_template
    request = TextRequest(prompt, system, raw, settings, [loaded.prompter.images.show(each) for each in images])
    model_prompt, settings = request.for_model(has_template=has_template)
    if as_json:
        result = loaded.start(model_prompt, settings).finish()
        print_json(asdict(result))
        if result.finish_reason == "length":
            note(f"warning: the reply was cut off at {limit_flag(settings, len(result.token_ids))}.")
    else:
        thinking = ThinkingPrinter()
        result = print_stream(loaded.start(model_prompt, settings, thinking), thinking)
        note(speed_line(result, settings))


def print_stream(stream: "Stream", thinking: ThinkingPrinter) -> "Result":
    """Prints a reply as it comes, and ends its line even after an error or Ctrl-C."""
    try:
        for piece in stream:
            thinking.end()
            print_piece(piece)
    finally:
        thinking.end()
        stream.close()
        print(flush=True)
    return stream.finish()


def speed_line(result: "Result", settings: Settings) -> str:
    """The line that follows a reply: its length and speed, any limit that cut it off, and what ran it."""
    tokens = len(result.token_ids)
    decode = f"{tokens} tokens at {result.timing.decode_tokens_per_s:.1f}/s in {result.steps} steps"
    if result.finish_reason == "length":
        decode += f", cut off at {limit_flag(settings, tokens)}"
    prefill = f"prompt of {result.prompt_tokens} at {result.timing.prefill_tokens_per_s:.0f}/s"
    return f"{decode}; {prefill}; {result.backend}, seed {result.seed}"
