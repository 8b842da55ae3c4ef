"""Replies in harmony: how they are read, and what their grammars allow."""

import io
import json
import random
import shutil

import jsonschema
import pytest

from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.support.options import Sampling
from orbitquant.runtime.text.defaults import ModelDefaults
from orbitquant.runtime.text.tokens.streaming import Detokenizer
from tests.text.chats import CLOCK, HI, WEATHER, calls, load, script

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>I look.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL_HEADER = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
CALL = CALL_HEADER + '{"city":"Oslo"}'
OSLO = [("weather", {"city": "Oslo"})]
TOOLS = [WEATHER, CLOCK]
INTEGER = {"type": "integer"}


@pytest.fixture
def harmony(stage):
    return stage("harmony")


@pytest.fixture
def model(chat_model):
    return chat_model("harmony")


def read(harmony, tokens, *, was_cut, **options):
    """The parts that each token gives, and then those of the reply's end."""
    layout, _ = harmony.prepare(template_kwargs={}, **options)
    parser = layout.parser()
    detokenizer = Detokenizer(harmony.tokenizer, (), layout.markers)
    return [*(parser.push(detokenizer.push(token)) for token in tokens), parser.finish(was_cut=was_cut)]


@pytest.mark.parametrize("options", [{}, dict(tools=TOOLS)])
@pytest.mark.parametrize(
    "written, reasoning, text",
    [
        (f"{FINAL}Yes.", "", "Yes."),
        (f"{THOUGHT}{FINAL}\nYes. ", "Hm.", "\nYes. "),
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}{FINAL}Yes.<|end|>", "Hm.\n\nHm.", "I look.\n\nYes."),
        (f"{FINAL}One.{NEXT}{THOUGHT}{FINAL}Two.", "Hm.", "One.\n\nTwo."),
        (f"<|channel|>commentary to=assistant{THOUGHT}<|channel|>final <|constrain|>JSON<|message|>1", "Hm.", "1"),
        ("<|channel|>commentary to=assistant<|message|>Yes.", "", "Yes."),
    ],
)
def test_each_channel_becomes_its_part(harmony, options, written, reasoning, text):
    parts = harmony.reply(written, template_kwargs={}, **options)
    assert (parts.reasoning, parts.text, parts.calls) == (reasoning, text, [])


@pytest.mark.parametrize("options", [dict(tools=TOOLS, tool_choice="none"), dict(json_schema=INTEGER)])
def test_a_model_that_wants_a_call_which_it_may_not_make_must_answer(harmony, options):
    _, matcher = harmony.prepare(**options)
    encode = harmony.tokenizer.encode_rendered
    assert harmony.follows(matcher, encode(THOUGHT))
    assert not harmony.follows(matcher, encode("<|channel|>c"))
    assert harmony.reply(f"{4 * THOUGHT}{FINAL}42", **options).text == "42"
    assert harmony.reply(f"{5 * THOUGHT}{FINAL}42", **options) is None
    assert harmony.reply("42", think=False, **options).text == "42"


def test_a_calls_arguments_may_end_with_a_line_break(harmony):
    parts = harmony.reply(f"{CALL}\n", tools=TOOLS)
    assert (parts.text, parts.calls) == ("", OSLO)


@pytest.mark.parametrize("choice", ["auto", "required", {"type": "function", "function": {"name": "weather"}}])
@pytest.mark.parametrize(
    "header",
    [
        CALL_HEADER,
        "<|channel|>commentary to=functions.weather<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.weather <|constrain|> json<|message|>",
        "<|channel|>commentary to=functions.weather<|message|>",
        "<|channel|>commentary to=functions.weather<|channel|>commentary<|message|>",
        "<|channel|>analysis to=functions.weather code<|message|>\n",
        " to=functions.weather<|channel|>commentary json<|message|>",
        " to=functions.weather<|channel|>analysis <|constrain|>json<|message|>",
    ],
)
def test_a_call_may_have_any_of_the_models_headers(harmony, header, choice):
    parts = harmony.reply(THOUGHT + PREAMBLE + header + '{"city": "Oslo"}', tools=TOOLS, tool_choice=choice)
    assert (parts.reasoning, parts.text, parts.calls) == ("Hm.", "I look.", OSLO)


@pytest.mark.parametrize(
    "written, options",
    [
        (CALL, dict(tools=TOOLS, tool_choice="none")),
        (CALL, dict(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "clock"}})),
        (CALL_HEADER + '{"city":1}', dict(tools=TOOLS)),
        (CALL_HEADER + '{"city":"Oslo"', dict(tools=TOOLS)),
        ("<|channel|>analysis to=python code<|message|>1", dict(tools=TOOLS)),
        ("<|channel|>commentary?<|message|>Yes.", dict(tools=TOOLS)),
        (f"{THOUGHT}{FINAL}Yes.", dict(tools=TOOLS, tool_choice="required")),
        ("<|channel|>commentary<|message|>Yes.", dict(tools=TOOLS, tool_choice="required")),
        (THOUGHT + CALL, dict(tools=TOOLS, think=False)),
        (5 * THOUGHT + CALL, dict(tools=TOOLS, tool_choice="required")),
        (f"{THOUGHT}{FINAL}Yes.", dict(json_schema=INTEGER)),
        (f"{FINAL}1{NEXT}{FINAL}2", dict(json_schema=INTEGER)),
        ("<|channel|>analysis<|message|>1", dict(json_schema=INTEGER)),
    ],
)
def test_the_grammar_forbids_what_the_request_does(harmony, written, options):
    assert harmony.reply(written, **options) is None


@pytest.mark.parametrize("ending", ["", "<|end|>"])
@pytest.mark.parametrize(
    "options", [dict(json_schema=INTEGER), dict(regex=r"\d+"), dict(grammar="start: /[0-9]/+"), dict(regex="(?s).*")]
)
def test_a_format_governs_the_final_message_alone(harmony, options, ending):
    parts = harmony.reply(f"{THOUGHT}{PREAMBLE}{FINAL}42{ending}", tools=TOOLS, **options)
    assert (parts.reasoning, parts.text) == ("Hm.\n\nI look.", "42")
    assert harmony.reply(4 * THOUGHT + CALL, tools=TOOLS, **options).calls == OSLO
    assert harmony.reply("42", think=False, **options).text == "42"


def test_a_custom_tools_input_follows_its_grammar(harmony):
    grammar = {"syntax": "lark", "definition": 'start: INT (" + " INT)*\n%import common.INT'}
    tools = [{"type": "custom", "custom": {"name": "add", "format": {"type": "grammar", "grammar": grammar}}}]
    header = THOUGHT + CALL_HEADER.replace("weather", "add")
    assert harmony.reply(header + '{"input":"2 + 3"}', tools=tools).calls == [("add", {"input": "2 + 3"})]
    assert harmony.reply(header + '{"input":"2 - 3"}', tools=tools) is None


@pytest.mark.parametrize("seed", range(5))
def test_whatever_the_grammar_of_a_required_call_allows_is_a_valid_call(harmony, seed):
    _, matcher = harmony.prepare(tools=TOOLS, tool_choice="required")
    draw = random.Random(seed)
    tokens = []
    while not matcher.is_complete:
        wanted = harmony.tokenizer.encode_rendered(draw.choice(["<|end|>", '"', "}", " to=f"]))
        if draw.random() < 0.5 or not harmony.follows(matcher, wanted):
            wanted = [draw.choice(harmony.allowed_tokens(matcher).tolist())]
            matcher.accept(wanted[0])
        tokens += wanted
    [call] = [call for parts in read(harmony, tokens, was_cut=False, tools=TOOLS) for call in parts.calls]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    jsonschema.validate(json.loads(call.arguments), schemas[call.name])


@pytest.mark.parametrize(
    "written, reasoning, text",
    [
        ("Go to=there, in json.", "", "Go to=there, in json."),
        ("word " * 100, "", "word " * 100),
        ("<|channel|>final Yes.", "", "Yes."),
        (f"<|channel|>analysis We think.{NEXT}{FINAL}Yes.", "We think.", "Yes."),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", "Hm.", "Yes."),
        (f"<|channel|>analysis<|message|>Hm.<|end|>{FINAL}Yes.", "Hm.", "Yes."),
        ("<|channel|>analysis<|message|>Hm.<|end|>Yes.", "Hm.", "Yes."),
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>final<|message|>Yes.", "Hm.", "Yes."),
        ("<|channel|>commentary??<|message|>Yes.", "", "Yes."),
        (f"<|channel|>commentary?{NEXT}{THOUGHT}{FINAL}Yes.", "Hm.", "Yes."),
        (f"<|channel|>We think.{NEXT}{THOUGHT}{FINAL}Yes.", "We think.\n\nHm.", "Yes."),
        (f"<|channel|>analysis<|message|>Hm.<|end|> 364<|start|>assistant{FINAL}Yes.", "Hm.\n\n364", "Yes."),
        (f"One.{NEXT}Two.<|end|>", "", "One.\n\nTwo."),
        ("<|channel|>final<|constrain|>We think.<|message|>Yes.", "We think.", "Yes."),
        (f"{FINAL}Y<|message|>e<|constrain|>s.", "", "Yes."),
    ],
)
def test_malformed_markup_loses_no_words_and_shows_no_marker(harmony, written, reasoning, text):
    parts = harmony.reply(written, template_kwargs={})
    assert (parts.reasoning, parts.text) == (reasoning, text)


@pytest.mark.parametrize("recipient", ["python", "browser.search", "functions.weather"])
def test_a_call_that_was_not_offered_is_shown(harmony, recipient):
    parts = harmony.reply(f"{THOUGHT}<|channel|>analysis to={recipient} code<|message|>1 + 1", template_kwargs={})
    assert parts.text == f"[The model called {recipient}, which is not among its tools.]\n1 + 1"
    assert (parts.reasoning, parts.calls) == ("Hm.", [])


@pytest.mark.parametrize("header", [CALL_HEADER, " to=functions.weather<|channel|>commentary json<|message|>"])
def test_a_reply_that_is_cut_anywhere_gives_the_start_of_each_part(harmony, header):
    arguments = '{"city":"Oslo"}'
    tokens = harmony.tokenizer.encode_rendered(THOUGHT + PREAMBLE + header + arguments)
    for length in range(len(tokens) + 1):
        all_parts = read(harmony, tokens[:length], was_cut=True, tools=TOOLS)
        assert "Hm.".startswith("".join(parts.reasoning for parts in all_parts))
        assert "I look.".startswith("".join(parts.text for parts in all_parts))
        streamed = "".join(piece.arguments for parts in all_parts for piece in parts.pieces)
        assert streamed == arguments[: max(0, length - len(tokens) + len(arguments))]
        assert any(parts.calls for parts in all_parts) == (length == len(tokens))


def test_words_that_spell_a_special_token_stay_words(model, monkeypatch):
    encode = model.prompter.tokenizer.encode_rendered
    spelled = [token for character in "<|end|>" for token in encode(character)]
    tokens = [*encode("<|channel|>commentary<|message|>"), *spelled, *encode(NEXT + CALL_HEADER + '{"city":"')]
    script(monkeypatch, model, [*tokens, *spelled, *encode('"}')])
    result = model.generate(HI, tools=TOOLS)
    assert (result.text, calls(result)) == ("<|end|>", [("weather", {"city": "<|end|>"})])
    assert result.finish_reason == "tool_calls"


@pytest.mark.parametrize("ending", ["<|return|>", "<|call|>"])
def test_a_plain_chat_has_its_thinking_apart_and_ends_at_either_token(model, monkeypatch, ending):
    script(monkeypatch, model, f"{THOUGHT}{FINAL}Yes.{ending}More.")
    stream = model.stream(HI, logprobs=0)
    assert "".join(stream) == "Yes."
    result = stream.result
    assert (result.reasoning, result.reasoning_tokens, result.finish_reason) == ("Hm.", 5, "stop")
    assert "".join(entry["token"] for entry in result.logprobs) == f"{THOUGHT}{FINAL}Yes."


def test_the_end_of_a_message_ends_no_reply_whatever_the_config_says(harmony):
    end, returned, called = harmony.tokenizer.encode_rendered("<|end|><|return|><|call|>")
    assert harmony.chat_format.replies.end_ids([end, 2]) == [returned, called, 2]


def test_a_stop_string_ends_only_the_answer(model, monkeypatch):
    script(monkeypatch, model, f"{THOUGHT}{FINAL}One. Two.")
    result = model.generate(HI, stop=[".", "final"])
    assert (result.reasoning, result.text, result.stop_string) == ("Hm.", "One", ".")


def test_a_special_token_as_a_stop_string_does_not_end_the_reply_before_its_answer(model, monkeypatch):
    script(monkeypatch, model, f"{THOUGHT}{FINAL}One.{NEXT}{FINAL}Two.")
    result = model.generate(HI, stop=["<|end|>", "<|start|>"])
    assert (result.reasoning, result.text, result.stop_string) == ("Hm.", "One.", "<|end|>")


def test_gpt_oss_samples_as_openai_recommends_unless_told_otherwise(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt_oss"), tmp_path / "model")

    def temperature_and_top_p(config, **given):
        (folder / "generation_config.json").write_text(json.dumps(config))
        sampling = ModelDefaults(open_folder(folder)).sampling(Sampling(**given))
        return sampling.temperature, sampling.top_p

    assert temperature_and_top_p({"do_sample": True}) == (1, 1)
    assert temperature_and_top_p({"do_sample": False}) == (0, 1)
    assert temperature_and_top_p({"top_p": 0.9}, temperature=0.5) == (0.5, 0.9)


def test_draft_tokens_change_nothing_under_the_grammar(model):
    [end] = model.prompter.tokenizer.encode_rendered("<|end|>")
    options = dict(tools=[CLOCK], tool_choice="required", logit_bias={end: 100}, seed=1)
    result = model.generate(HI, **options)
    assert calls(result) == [("clock", {})]
    assert result.steps < len(result.token_ids) - 1
    with load(model.placed.folder.path, speculation=False) as plain:
        assert plain.generate(HI, **options).token_ids == result.token_ids


def test_a_prompt_without_the_start_of_a_reply_lets_the_model_write_it(harmony):
    options = dict(tools=TOOLS, template_kwargs={"add_generation_prompt": False})
    assert harmony.reply(f"<|start|>assistant{CALL}", **options).calls == OSLO


def test_the_chat_command_keeps_only_the_answers(model, cli, monkeypatch, tmp_path):
    script(monkeypatch, model, f"{THOUGHT}{FINAL}One.", f"{THOUGHT}{FINAL}Two.")
    monkeypatch.setattr("orbitquant.runtime.load.load_text_model", lambda *_: model)
    monkeypatch.setattr(model.scheduler, "shrinks_when_idle", True)  # A chat turns it off, and the model is shared.
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\nAgain\n/save {tmp_path / 'chat.json'}\n"))
    status, out, err = cli("chat")
    assert (status, out, err.count("Hm.")) == (0, "One.\nTwo.\n", 2)
    assert "Hm." not in (tmp_path / "chat.json").read_text()


def test_the_command_takes_an_effort_and_prints_thinking_on_standard_error(model, cli, monkeypatch):
    script(monkeypatch, model, f"{THOUGHT}{FINAL}42")
    monkeypatch.setattr("orbitquant.runtime.load.load_text_model", lambda *_: model)
    status, out, err = cli("generate", "Hi", "--reasoning-effort", "high")
    assert (status, out) == (0, "42\n")
    assert err.startswith("Hm.\n\n")
    status, _, err = cli("generate", "Hi", "--reasoning-effort", "hard")
    assert status == 2
    assert "xhigh" in err
