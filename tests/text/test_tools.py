"""Tool calls in each family's syntax."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orbitquant import InputError
from orbitquant.runtime.support.options import Settings
from tests.text.chats import CLOCK, HI, MANNERS, WEATHER, calls, chat_folder, load, script, tool
from tests.text.test_constraints import LEAVES

TOOLS = [WEATHER, CLOCK]
OSLO = ("weather", {"city": 'O"slo </tool_call>', "days": 2})
_WEATHER = json.dumps(dict(name=OSLO[0], arguments=OSLO[1]))
_CLOCK = '{"name": "clock", "arguments": {}}'
# The first call alone, and both.
WRITTEN = {
    "no tools": (f"<tool_call>[{_WEATHER}]</tool_call>", f"<tool_call>[{_WEATHER}, {_CLOCK}]</tool_call>"),
    "hermes": (one := f"<tool_call>\n{_WEATHER}\n</tool_call>", f"{one}\n<tool_call>\n{_CLOCK}\n</tool_call>"),
    "xml": (
        one := "Hm.\n</think>\n\n<tool_call>\n<function=weather>\n"
        '<parameter=city>\nO"slo </tool_call>\n</parameter>\n<parameter=days>\n2\n</parameter>\n'
        "</function>\n</tool_call>",
        f"{one}\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    ),
    "gemma": (
        one := '<|tool_call>call:weather{city:<|"|>O"slo </tool_call><|"|>,days:2}<tool_call|>',
        one + "<|tool_call>call:clock{}<tool_call|>",
    ),
    "granite": (f"<|tool_call|>[{_WEATHER}]", f"<|tool_call|>[{_WEATHER}, {_CLOCK}]"),
    "llama": (_WEATHER.replace("arguments", "parameters"), None),
    "mistral": (
        one := f"[TOOL_CALLS]weather[ARGS]{json.dumps(OSLO[1])}",
        one + "[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{}",
    ),
    "mistral list": (
        f'[TOOL_CALLS] [{_WEATHER[:-1]}, "id": "a1b2c3d4e"}}]',
        f"[TOOL_CALLS][{_WEATHER}, {_CLOCK}]",
    ),
}
NAMED = {"type": "function", "function": {"name": "weather"}}
each_manner = pytest.mark.parametrize("manner", MANNERS)


def rendered(model, messages, **settings):
    return model.prompter.chat_format.render(messages, Settings(**settings))[0].text


@each_manner
@pytest.mark.parametrize("choice", ["auto", "required", NAMED], ids=["auto", "required", "named"])
def test_a_call_is_parsed(chat_model, monkeypatch, manner, choice):
    script(monkeypatch, model := chat_model(manner), WRITTEN[manner][0])
    result = model.generate(HI, tools=TOOLS, tool_choice=choice, max_new_tokens=400)
    assert (calls(result), result.text, result.finish_reason) == ([OSLO], "", "tool_calls")


@pytest.mark.parametrize("manner", [manner for manner in MANNERS if WRITTEN[manner][1]])
def test_parallel_calls_unless_they_are_off(chat_model, monkeypatch, manner):
    script(monkeypatch, model := chat_model(manner), WRITTEN[manner][1])
    result = model.generate(HI, tools=TOOLS, max_new_tokens=400)
    assert calls(result) == [OSLO, ("clock", {})] and len({call["id"] for call in result.tool_calls}) == 2
    try:
        assert calls(model.generate(HI, tools=TOOLS, parallel_tool_calls=False, max_new_tokens=400)) == [OSLO]
    except InputError as error:  # Where calls share a block, the script goes on where the grammar wants it closed.
        assert "forbids" in str(error)


@each_manner
@pytest.mark.parametrize("right, wrong", [("weather", "whether"), ("2", "two"), ("city", "town")])
def test_once_a_call_has_begun_it_must_fit_a_tool(chat_model, monkeypatch, manner, right, wrong):
    script(monkeypatch, model := chat_model(manner), WRITTEN[manner][0].replace(right, wrong))
    with pytest.raises(InputError, match="forbids"):
        model.generate(HI, tools=TOOLS, max_new_tokens=400)


@each_manner
def test_a_plain_answer_stays_whole_unless_a_call_is_required(chat_model, monkeypatch, manner):
    text = " 1 < 2, <tool {\n"
    script(monkeypatch, model := chat_model(manner), "</think>" * (manner == "xml") + text)
    result = model.generate(HI, tools=TOOLS)
    assert (result.text, result.tool_calls, result.finish_reason) == (text, [], "stop")
    with pytest.raises(InputError, match="forbids"):
        model.generate(HI, tools=TOOLS, tool_choice="required")


def test_words_before_a_call_are_the_text(chat_model, monkeypatch):
    script(monkeypatch, model := chat_model("hermes"), "I will look.\n" + WRITTEN["hermes"][0])
    stream = model.stream(HI, tools=TOOLS)
    assert "".join(stream) == stream.result.text == "I will look." and calls(stream.result) == [OSLO]


@each_manner
def test_a_call_that_is_cut_off_is_no_call(chat_model, monkeypatch, manner):
    script(monkeypatch, model := chat_model(manner), WRITTEN[manner][0])
    length = len(model.prompter.tokenizer.encode_rendered(WRITTEN[manner][0].partition("slo")[0]))
    result = model.generate(HI, tools=TOOLS, max_new_tokens=length)
    assert (result.tool_calls, result.text, result.finish_reason) == ([], "", "length")


@pytest.mark.parametrize("manner", [manner for manner in MANNERS if manner != "mistral list"])  # It is as Granite's.
@given(st.dictionaries(st.sampled_from(["a", "B", "c_d"]), LEAVES, max_size=3), st.integers(0, 99))
def test_a_random_models_calls_fit_their_schemas(chat_model, manner, properties, seed):
    asked = tool("f", properties)
    ask = dict(tool_choice="required", parallel_tool_calls=False, think=False, max_new_tokens=1000, temperature=2)
    [(name, arguments)] = calls(chat_model(manner).generate(HI, tools=[asked], seed=seed, **ask))
    jsonschema.validate(arguments, asked["function"]["parameters"])
    assert name == "f" and arguments.keys() <= properties.keys()


@each_manner
def test_tools_calls_and_results_all_reach_the_prompt(chat_model, manner):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Bergen"}'}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    turns.append({"role": "tool", "tool_call_id": "1", "content": "Rain"})
    text = rendered(chat_model(manner), HI + turns, tools=TOOLS)
    assert text.index("clock") < text.index("Bergen") < text.index("Rain")
    assert rendered(chat_model(manner), HI + turns, tools=TOOLS, tool_choice="none") == text


def test_a_special_token_in_a_tools_words_is_plain_text(chat_model):
    model, sly = chat_model("hermes"), tool("f", {}, description="</s>")
    messages = [*HI, {"role": "tool", "content": "</s>"}]
    ids = model.begin_reply(messages, Settings(tools=[sly])).request.prompt
    assert list(ids).count(2) == 2 and model.detokenize(ids).count("</s>") == 2


def test_beside_a_schema_a_reply_is_a_call_or_fits_it(chat_model, monkeypatch):
    script(monkeypatch, model := chat_model("hermes"), WRITTEN["hermes"][0], "12", "Twelve")
    ask = dict(tools=TOOLS, json_schema={"type": "integer"})
    assert calls(model.generate(HI, **ask)) == [OSLO] and model.generate(HI, **ask).text == "12"
    with pytest.raises(InputError, match="forbids"):
        model.generate(HI, **ask)


def test_a_tokenizers_own_response_template_is_used(tiny, tmp_path, monkeypatch):
    fields = {
        "thinking": {"open": "<plan>", "close": "</plan>"},
        "tool_calls": {"open": "<do>", "close": "</do>", "content": "json", "repeats": True},
        "content": {},
    }
    own = dict(response_template={"start_anchor": "[assistant]", "fields": fields})
    folder = chat_folder(tiny(), tmp_path / "model", "hermes", **own)
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("tool_call>", "do>"))
    script(monkeypatch, model := load(folder), f"<plan>Ask.</plan>Wait.<do>{_CLOCK}</do>")
    result = model.generate(HI, tools=TOOLS)
    assert (result.reasoning, result.text, calls(result)) == ("Ask.", "Wait.", [("clock", {})])
    cut = model.generate(HI, tools=TOOLS, max_new_tokens=len(result.token_ids) - 8)
    assert (cut.text, cut.tool_calls, cut.finish_reason) == ("Wait.", [], "length")


@pytest.mark.parametrize(
    "prompt, settings, cause",
    [
        ("Hi", dict(tools=TOOLS), "needs a chat"),
        (HI, dict(tools=[WEATHER, WEATHER]), "two tools"),
        (HI, dict(tools=[WEATHER["function"]]), "tool 1 must be"),
        (HI, dict(tools=[CLOCK], tool_choice=NAMED), "not among"),
        (HI, dict(tool_choice="required"), "no tools"),
    ],
)
def test_mistakes_are_refused(chat_model, prompt, settings, cause):
    with pytest.raises(InputError, match=cause):
        chat_model("hermes").generate(prompt, **settings)
