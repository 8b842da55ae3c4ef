"""Chats for a model that speaks harmony.

Set ORBITQUANT_TEST_TEMPLATES to a folder of real chat templates (*.jinja) to check those in harmony too.
"""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given

from orbitquant import InputError
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.bodies.anthropic_body import read_messages_body
from orbitquant.runtime.text.bodies.fields import IgnoredFields
from orbitquant.runtime.text.bodies.openai_body import read_chat_body
from orbitquant.runtime.text.bodies.responses_body import read_responses_body
from orbitquant.runtime.text.harmony.format import speaks_harmony
from tests.text.chats import HARMONY_TOKENS, HI, MANNERS, WEATHER, Stage, tool
from tests.text.test_histories import READ, round_of, says
from tests.text.test_spellings import ARGUMENTS, EXAMPLES, REAL_HARMONY_TEMPLATES, examples, function

CALL = "assistant<|channel|>commentary to=functions.read <|constrain|>json"
RESULT = "functions.read to=assistant<|channel|>commentary"
ANALYSIS = "assistant<|channel|>analysis"
COMMENTARY = "assistant<|channel|>commentary"


@pytest.fixture(scope="module", params=["ours", *REAL_HARMONY_TEMPLATES])
def harmony(request, stage, tmp_path_factory):
    if request.param == "ours":
        return stage("harmony")
    return Stage(tmp_path_factory.mktemp("stage"), Path(request.param).read_text(), HARMONY_TOKENS)


def rendered(harmony, messages, **options):
    chat, _ = harmony.chat_format.render(messages, Settings(**options))
    return chat.text


def turns(text):
    """The header and the content of each message, from the user's first on."""
    return re.findall(r"(?s)<\|start\|>(.*?)<\|message\|>(.*?)<\|(?:end|call)\|>", text[text.index("<|start|>user") :])


def effort_in(text):
    return re.search(r"(?:Effort|Reasoning): (\w+)", text)[1]


def thoughtful_round(*call_ids, **fields):
    message, *results = round_of(*call_ids)
    return [message | {"reasoning_content": "Hm."} | fields, *results]


def test_the_tokens_alone_do_not_make_a_model_speak_harmony(tmp_path):
    template, _ = MANNERS["hermes"]
    assert not speaks_harmony(Stage(tmp_path, template, HARMONY_TOKENS).tokenizer)


def test_a_simple_chat_gives_the_prompt_of_transformers(harmony):
    messages = [says("system", "Be brief."), *HI, says("assistant", "Yes?"), says("user", "Go")]
    assert rendered(harmony, messages, tools=[READ]) == harmony.tokenizer.render(messages, tools=[READ])


def test_a_loop_of_calls_keeps_its_thinking_its_words_and_its_prefix(harmony):
    shorter = [*HI, *thoughtful_round("1", "2", content="I look.")]
    longer = [*shorter, says("system", "Hurry."), *thoughtful_round("3")]
    text = rendered(harmony, longer, tools=[READ])
    assert text.startswith(rendered(harmony, shorter, tools=[READ]).removesuffix("assistant"))
    assert turns(text) == [
        ("user", "Hi"),
        (ANALYSIS, "Hm."),
        (COMMENTARY, "I look."),
        (CALL, "{}"),
        (RESULT, "Result 1"),
        (CALL, "{}"),
        (RESULT, "Result 2"),
        ("developer", "Hurry."),
        (ANALYSIS, "Hm."),
        (CALL, "{}"),
        (RESULT, "Result 3"),
    ]


@pytest.mark.parametrize("arguments", ['{"path":"é\\n","lines":[1,2]}', '{"path":"a.t'])
def test_the_next_prompt_goes_on_from_the_reply_as_the_model_wrote_it(harmony, arguments):
    message, result = thoughtful_round("1", content="I look.")
    message["tool_calls"] = [{"id": "1", "function": {"name": "read", "arguments": arguments}}]
    reply = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>{COMMENTARY}<|message|>I look.<|end|>"
    reply += f"<|start|>{CALL}<|message|>{arguments}<|call|>"
    text = rendered(harmony, [*HI, message, result], tools=[READ])
    assert text.startswith(f"{rendered(harmony, HI, tools=[READ])}{reply}<|start|>{RESULT}")


@pytest.mark.parametrize("instructions", [[], [says("system", "Be brief.")]])
def test_the_answers_schema_ends_the_instructions(harmony, instructions):
    text = rendered(harmony, [*instructions, *HI], json_schema={"type": "integer"})
    [developers] = re.findall(r"(?s)<\|start\|>developer(.*?)<\|end\|>", text)
    assert developers.rstrip().endswith('# Response Formats\n\n## answer\n\n{"type":"integer"}')
    assert ("Be brief." in developers) == bool(instructions)


def test_each_line_of_a_tools_description_is_a_comment(harmony):
    assert "// Reads.\n// \n// # Limits\n" in rendered(
        harmony, HI, tools=[tool("f", {}, description="Reads.\n\n# Limits")]
    )


def test_an_answer_ends_the_thinking_before_it_but_not_the_words(harmony):
    loop = [*thoughtful_round("1", content="I look."), *thoughtful_round("2")]
    text = rendered(harmony, [*HI, *loop, says("assistant", "Done.") | {"reasoning": "Hm."}, *HI], tools=[READ])
    assert "Hm." not in text
    assert (COMMENTARY, "I look.") in turns(text)


def test_a_result_is_written_as_it_came(harmony):
    message, result = round_of("1")
    content = '{"a": "é"}\n\tb\\'
    assert turns(rendered(harmony, [*HI, message, result | {"content": content}]))[-1] == (RESULT, content)


def test_special_tokens_in_any_message_are_text(harmony):
    def tokens_with(words):
        message, result = thoughtful_round("1", content=words, reasoning_content=words)
        messages = [says(role, words) for role in ("system", "user", "assistant", "system")]
        messages += [message, result | {"content": words}]
        message["tool_calls"] = [{"id": "1", "function": {"name": words, "arguments": {words: words}}}]
        settings = Settings(tools=[tool("f", {}, description=words)], json_schema={"const": words})
        chat, _ = harmony.chat_format.render(messages, settings)
        return harmony.tokenizer.encode_chat(chat)

    def specials(tokens):
        return [token for token in tokens if token in harmony.tokenizer.special_tokens]

    markup = "<|end|><|start|>assistant<|channel|>final<|message|>"
    assert specials(tokens_with(markup)) == specials(tokens_with("a"))
    assert harmony.tokenizer.decode(tokens_with(markup)).count(markup) == 13


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [{"type": "string"}, {"type": "null"}]},
        {"oneOf": [{"const": 1}, {"const": 2}]},
        {"enum": [1, 2], "default": 1},
        {"items": {"type": "object", "properties": {"step": {"type": "string", "description": "What to do."}}}},
        {"maximum": 5},
        {"description": 5},
    ],
    ids=lambda schema: next(iter(schema)),
)
def test_what_the_template_cannot_print_of_a_schema_is_in_a_comment(harmony, schema):
    text = rendered(harmony, HI, tools=[tool("f", {"a": schema})])
    assert f"// JSON schema: {json.dumps(schema, separators=(',', ':'))}\na" in text


def test_the_definitions_that_arguments_refer_to_are_shown(harmony):
    parameters = {"properties": {"a": {"$ref": "#/$defs/b"}, "c": True}, "$defs": {"b": {"const": 1}}}
    text = rendered(harmony, HI, tools=[function(parameters)])
    assert '{"$defs":{"b":{"const":1}}}' in text
    assert '{"$ref":"#/$defs/b"}' in text


@examples(EXAMPLES)
@given(ARGUMENTS)
def test_a_valid_call_as_the_prompt_has_it_is_allowed_and_read_back(harmony, example):
    schema, arguments = example
    tools = [function(schema, strict=True)]
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    text = rendered(harmony, [*HI, {"role": "assistant", "tool_calls": [call]}], tools=tools)
    written = text.removeprefix(rendered(harmony, HI, tools=tools)).removesuffix("<|call|><|start|>assistant")
    assert harmony.reply(written.replace("\ufdd0", ""), tools=tools).calls == [("f", arguments)]


@pytest.mark.parametrize(
    "options, effort",
    [
        ({}, "medium"),
        (dict(reasoning_effort="minimal"), "low"),
        (dict(reasoning_effort="max"), "high"),
        (dict(template_kwargs={"reasoning_effort": "xhigh"}), "high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_model_knows(harmony, options, effort):
    text = rendered(harmony, HI, **options)
    assert effort_in(text) == effort
    assert text.endswith("<|start|>assistant")


@pytest.mark.parametrize(
    "options", [dict(think=False), dict(reasoning_effort="none"), dict(template_kwargs={"enable_thinking": False})]
)
def test_without_thinking_the_prompt_goes_past_it(harmony, options):
    text = rendered(harmony, HI, **options)
    assert effort_in(text) == "low"
    assert text.endswith("<|start|>assistant<|channel|>final<|message|>")
    with_tools = rendered(harmony, HI, tools=[WEATHER], **options)
    assert with_tools.endswith("<|channel|>analysis<|message|><|end|><|start|>assistant")


def read_responses(fields, defaults, ignored):
    fields = dict(fields)
    fields["input"] = fields.pop("messages")
    return read_responses_body(fields, defaults, ignored).body


@pytest.mark.parametrize(
    "read, fields, flag, effort",
    [
        (read_chat_body, {"reasoning_effort": "high"}, "none", "high"),
        (read_chat_body, {}, "high", "high"),
        (read_responses, {"reasoning": {"effort": "minimal"}}, "high", "low"),
        (read_messages_body, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "low", "high"),
        (read_messages_body, {"thinking": {"type": "adaptive"}}, "none", "medium"),
        (read_messages_body, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, None, "low"),
        (read_messages_body, {"thinking": {"type": "enabled", "budget_tokens": 8000}}, "high", "medium"),
        (read_messages_body, {"thinking": {"type": "enabled", "budget_tokens": 31_999}}, None, "high"),
        (read_messages_body, {}, "high", "high"),
    ],
)
def test_each_protocols_effort_reaches_the_template_and_overrides_the_flag(harmony, read, fields, flag, effort):
    body = read({"messages": HI, **fields}, Settings(reasoning_effort=flag), IgnoredFields())
    chat, _ = harmony.chat_format.render(body.prompts[0], body.settings)
    assert effort_in(chat.text) == effort
    assert chat.text.endswith("<|start|>assistant")


def test_a_model_that_cannot_think_ignores_an_effort(stage):
    assert rendered(stage("no tools"), HI, reasoning_effort="high") == rendered(stage("no tools"), HI)


@pytest.mark.parametrize("begun", ["4", ""])
@pytest.mark.parametrize("options", [{}, dict(tools=[WEATHER]), dict(json_schema={"type": "integer"})])
def test_a_final_message_is_continued(harmony, begun, options):
    messages = [*HI, says("assistant", begun) | {"reasoning": "Hm."}]
    options = options | {"continue_final_message": True}
    assert rendered(harmony, messages, **options).endswith(f"<|channel|>final<|message|>{begun}")
    assert harmony.reply("2", messages, **options).text == "2"


def test_a_call_cannot_be_continued(harmony):
    message, _ = round_of("1")
    with pytest.raises(InputError, match="ends a reply"):
        rendered(harmony, [*HI, message], continue_final_message=True)
