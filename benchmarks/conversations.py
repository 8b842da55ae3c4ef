"""What a user waits for: later turns of a conversation, a stream beside a long prefill, and a request after others."""

import time
from itertools import pairwise

from benchmarks import harness, models
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.support.options import DEFAULT_MODEL, LoadOptions, Settings
from orbitquant.runtime.text.model import TextModel

TURNS = 6
QUESTION_TOKENS = 20
REPLY_TOKENS = 32


def distinct_prompt(length: int, number: int) -> list[int]:
    """A prompt that shares no prefix with those of other numbers."""
    return [number, *models.prompt(length - 1)]


def conversations(model: TextModel, system_tokens: int) -> list[harness.Row]:
    """The time to each first token, while two conversations with different system prompts take turns."""
    histories = [distinct_prompt(system_tokens, number) for number in (1, 2)]
    rows = []
    for turn in range(1, TURNS + 1):
        for name, history in zip("AB", histories, strict=True):
            history += distinct_prompt(QUESTION_TOKENS, turn)
            began = time.perf_counter()
            result = model.generate(history, max_new_tokens=REPLY_TOKENS, seed=turn, ignore_eos=True)
            first_token_s = time.perf_counter() - began - (REPLY_TOKENS - 1) / result.timing.decode_tokens_per_s
            history += result.token_ids
            counts = {"prompt": result.prompt_tokens, "cached": result.cached_tokens}
            rows.append({"turn": f"{name}{turn}", **counts, "first token, s": first_token_s})
    return [row | {"share of the first turn": row["first token, s"] / rows[0]["first token, s"]} for row in rows]


def _longest_gap(times: list[float]) -> float:
    return max(later - earlier for earlier, later in pairwise(times))


def beside_a_long_prefill(model: TextModel, prompt_tokens: int) -> harness.Row:
    """A stream's gaps while a long prompt is prefilled, and how long a cancelled prefill can take to end."""
    scheduler = model.scheduler
    token_times = []
    turn_times = []
    endless = Settings(max_new_tokens=model.network.max_length, seed=0, ignore_eos=True)
    stream = model.begin_reply(distinct_prompt(8, 3), endless).generation()
    long = model.begin_reply(distinct_prompt(prompt_tokens, 4), Settings(max_new_tokens=1)).generation()

    def long_has_ended() -> bool:
        """The scheduler asks this as often as it looks for cancelled requests and Ctrl-C."""
        turn_times.append(time.perf_counter())
        if len(stream.tokens) > len(token_times):
            token_times.extend([turn_times[-1]] * (len(stream.tokens) - len(token_times)))
        return long.ended

    with scheduler.submitted(stream):
        scheduler.run_until(lambda: stream.tokens)
        scheduler.submit(long)
        scheduler.run_until(long_has_ended)
    prefill_s = turn_times[-1] - turn_times[0]
    gap_s = _longest_gap([*token_times, turn_times[-1]])
    turn_s = _longest_gap(turn_times)
    return {
        "prefill, s": prefill_s,
        "stream's longest gap, s": gap_s,
        "as a share": gap_s / prefill_s,
        "longest wait to cancel, s": turn_s,
        "its share": turn_s / prefill_s,
    }


def lone_request(model: TextModel, runs: int) -> list[harness.Row]:
    """The time of a step for a request that came alone, and for the last of eight once the other seven have ended."""

    def step_ms(neighbours: int) -> harness.Figures:
        settings = [Settings(max_new_tokens=count, ignore_eos=True) for count in [2] * neighbours + [2 * REPLY_TOKENS]]
        *others, last = (model.begin_reply(models.prompt(8), each).generation() for each in settings)
        with model.scheduler.submitted(*others, last):
            model.scheduler.run_until(lambda: len(last.tokens) >= REPLY_TOKENS)
            began = time.perf_counter()
            before = len(last.tokens)
            model.scheduler.run_until(lambda: last.ended)
        return {"step, ms": 1e3 * (time.perf_counter() - began) / (len(last.tokens) - before)}

    field = {"alone": lambda: step_ms(0), "last of eight": lambda: step_ms(MAX_DECODE_ROWS - 1)}
    return [{"request": name, **figures} for name, figures in harness.interleaved(field, runs).items()]


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default=DEFAULT_MODEL, help=f"{', '.join(models.SHAPES)}, a folder or a hub id")
    flags.add_argument("--system", type=int, default=1500, help="tokens of each conversation's system prompt")
    flags.add_argument("--long", type=int, default=8000, help="tokens of the long prompt")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    model = models.load(arguments.model, LoadOptions(kv="int8", backend=backend))
    report.table("Two conversations", conversations(model, arguments.system))
    report.table("Beside a long prefill", [beside_a_long_prefill(model, arguments.long)])
    report.table("A lone request", lone_request(model, arguments.runs))
    report.finish()


if __name__ == "__main__":
    main()
