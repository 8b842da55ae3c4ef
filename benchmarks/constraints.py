"""Decode speed under a schema, a regular expression and tools, against that of a plain request."""

from functools import partial
from typing import Any

from benchmarks import harness, models
from orbitquant.runtime.support.options import DEFAULT_MODEL, LoadOptions

QUESTION = [{"role": "user", "content": "List ten famous scientists, each with a year of birth and a short biography."}]
_FIELDS = {"name": {"type": "string"}, "born": {"type": "integer"}, "biography": {"type": "string"}}
_PERSON = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 10}
_TOOL = {"name": "store", "description": "Stores people.", "parameters": {"properties": {"people": _PEOPLE}}}
REQUESTS: dict[str, dict[str, Any]] = {
    "plain": {"ignore_eos": True},
    "json_schema": {"json_schema": _PEOPLE},
    "regex": {"regex": r"([A-Z][a-z]+ [A-Z][a-z]+ \(\d{4}\): [^\n]+\n){10}"},
    "tools": {"tools": [{"type": "function", "function": _TOOL}], "tool_choice": "required"},
    "logprobs=5": {"logprobs": 5, "ignore_eos": True},
}


def main(argv: list[str] | None = None) -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--model", default=DEFAULT_MODEL, help="a folder or a hub id")
    flags.add_argument("--new", type=int, default=128, help="tokens in a turn")
    arguments = flags.parse_args(argv)
    backend = harness.native_backend(arguments)
    report = harness.Report(arguments, backend)
    model = models.load(arguments.model, LoadOptions(kv="int8", backend=backend))

    def decode(settings: dict[str, Any]) -> harness.Figures:
        result = model.generate(QUESTION, max_new_tokens=arguments.new, seed=1, **settings)
        return {"tokens": len(result.token_ids), "decode/s": result.timing.decode_tokens_per_s}

    results = harness.interleaved({name: partial(decode, each) for name, each in REQUESTS.items()}, arguments.runs)
    plain = results["plain"]["decode/s"]
    rows = [{"request": name, **each, "relative speed": each["decode/s"] / plain} for name, each in results.items()]
    report.table("Constraints", rows)
    report.finish()


if __name__ == "__main__":
    main()
