"""Any history that OpenAI takes reaches the model whole, whatever rules its chat template has.

The templates here are small ones with the rules of real ones. Set ORBITQUANT_TEST_TEMPLATES to a folder of *.jinja
files to run the properties over those instead.
"""

import json
import os
import re
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.folders import byte_tokenizer
from orbitquant import InputError
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.chat.chat_format import ChatFormat
from orbitquant.runtime.text.chat.messages import for_template
from orbitquant.runtime.text.chat.template_probes import try_to_render
from orbitquant.runtime.text.harmony.format import speaks_harmony
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer
from tests.text.chats import HARMONY_TEMPLATE, HARMONY_TOKENS


def refuse_if(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


def template(rules="", content="{{ m.content }}", call="", arguments="f.arguments | tojson", lists_tools=True):
    """`rules` is run for each message `m`, and `call` for each of its calls `c`."""
    example = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    tools = "{% if tools %}[tools]{{ tools | tojson }}" + example + "{% endif %}" if lists_tools else ""
    written = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ ' + arguments + " }}}\n</tool_call>"
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + written + "{% endfor %}"
    turn = rules + "[{{ m.role }}]" + content + (calls if lists_tools else "") + "</s>"
    turns = "{% set seen = namespace(turns=0) %}{% for m in messages %}" + turn + "{% endfor %}"
    return tools + turns + "{% if add_generation_prompt %}[assistant]{% endif %}"


SYSTEM_FIRST = refuse_if("m.role == 'system' and not loop.first")
ALTERNATING = (
    "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
    + refuse_if("m.role != ['user', 'assistant'][seen.turns % 2]")
    + "{% set seen.turns = seen.turns + 1 %}{% endif %}"
)
WORDS_OR_CALLS = "{% if not m.tool_calls %}{{ m.content }}{% endif %}"
TEMPLATES = {
    "takes anything": template(),
    "knows no tools": template(lists_tools=False),
    "has two roles": template(refuse_if("m.role in ('system', 'tool')") + ALTERNATING, lists_tools=False),
    "drops late system messages": template("{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"),
    "needs a user and mapped arguments": refuse_if("'user' not in messages | map(attribute='role')")
    + template(SYSTEM_FIRST, arguments="dict(f.arguments.items()) | tojson"),
    "alternates around calls": template(
        SYSTEM_FIRST + ALTERNATING + refuse_if("m.role == 'assistant' and not (m.content or m.tool_calls)")
    ),
    "has short ids and no words beside calls": template(
        SYSTEM_FIRST + ALTERNATING, WORDS_OR_CALLS, refuse_if("c.id | length != 9")
    ),
    "takes one call at a time": template(refuse_if("m.tool_calls | length > 1"), WORDS_OR_CALLS),
    "harmony": HARMONY_TEMPLATE,
    "needs descriptions": "{% for t in tools or [] %}{{ t.function.description + '.' }}{% endfor %}" + template(),
}
EXAMPLES = 25
if "ORBITQUANT_TEST_TEMPLATES" in os.environ:
    PATHS = sorted(Path(os.environ["ORBITQUANT_TEST_TEMPLATES"]).glob("*.jinja"))
    EXAMINED = {path.stem: path.read_text(encoding="utf-8") for path in PATHS}
    EXAMPLES = 150
else:
    EXAMINED = TEMPLATES
each_template = pytest.mark.parametrize("source", EXAMINED.values(), ids=EXAMINED)

WORD = re.compile(r"word\d+x")
SCHEMAS = [
    {"type": "object", "properties": {"path": {"type": "string", "description": "A file."}}, "required": ["path"]},
    {"type": "object", "properties": {"a": True, "b": {}, "c": {"type": ["string", "null"]}, "d": {"type": "array"}}},
    {"properties": {"a": {"anyOf": [{"$ref": "#/$defs/b"}, {"type": "null"}]}}, "$defs": {"b": {"type": "object"}}},
    {"type": "object"},
    {},
    None,
]
READ = {"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": SCHEMAS[0]}}


@cache
def tokenizer_with(source):
    with TemporaryDirectory() as folder:
        inner = byte_tokenizer()
        if "<|channel|>" in source:
            inner.add_tokens(HARMONY_TOKENS, special_tokens=True)
        inner.save_pretrained(folder)
        Path(folder, "chat_template.jinja").write_text(source, encoding="utf-8")
        return Tokenizer({path.name: path for path in Path(folder).iterdir()})


@cache
def format_with(source):
    return ChatFormat(tokenizer_with(source))


def rendered(source, messages, **keywords):
    chat, _ = format_with(source).render(messages, Settings(**keywords))
    return chat.text


def says(role, content):
    return {"role": role, "content": content}


def round_of(*call_ids, arguments="{}"):
    calls = [
        {"id": each, "type": "function", "function": {"name": "read", "arguments": arguments}} for each in call_ids
    ]
    results = [{"role": "tool", "tool_call_id": each, "content": f"Result {each}"} for each in call_ids]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *results]


@st.composite
def histories(draw):
    """A list of turns, each a list of messages. No word comes twice."""
    numbers = count()

    def word():
        return f"word{next(numbers)}x"

    def content():
        return draw(st.sampled_from([word(), word(), word(), [{"type": "text", "text": word()}], ""]))

    def call_round():
        call_ids = st.sampled_from(["call_" + "b" * 24, "abcDEF123", "1", "toolu_01-x", "ü"])
        message, *results = round_of(*draw(st.lists(call_ids, min_size=1, max_size=3, unique=True)))
        message["content"] = draw(st.sampled_from([None, "", word()]))
        for call in message["tool_calls"]:
            whole = json.dumps({"path": word()})
            call["function"]["arguments"] = draw(st.sampled_from([whole, whole, whole[:-2], "null", "", "[1]"]))
        return [message, *draw(st.permutations([result | {"content": content()} for result in results]))]

    kinds = st.sampled_from(["user", "round", "assistant", "system", "user", "round", "developer"])
    order = draw(st.lists(kinds, min_size=1, max_size=7))
    return [call_round() if kind == "round" else [says(kind, content())] for kind in order]


@st.composite
def tool_lists(draw):
    optional = {"description": st.sampled_from(["Reads.", "", None]), "parameters": st.sampled_from(SCHEMAS)}
    function = draw(st.fixed_dictionaries({"name": st.just("word999x")}, optional=optional))
    return draw(st.sampled_from([None, [READ], [READ, {"type": "function", "function": function}]]))


def flat(turns):
    return [message for turn in turns for message in turn]


def words_in(value):
    return set(WORD.findall(json.dumps(value)))


def late_systems_stay(messages, text):
    earlier = set()
    for message in messages:
        if message["role"] not in ("system", "developer"):
            earlier |= words_in(message)
        elif any(text.index(own) < text.index(other) for own in words_in(message) for other in earlier):
            return False
    return True


@each_template
@settings(max_examples=EXAMPLES)
@given(histories(), tool_lists())
def test_any_history_reaches_the_model_whole(source, turns, tools):
    messages = flat(turns)
    text = rendered(source, messages, tools=tools)
    assert words_in(text) == words_in([messages, tools])
    assert late_systems_stay(messages, text)
    assert rendered(source, messages, tools=tools, tool_choice="none") == text


@each_template
@settings(max_examples=EXAMPLES)
@given(st.data())
def test_a_history_that_the_template_takes_gives_the_prompt_of_transformers(source, data):
    turns = [[says("user", "word100x")], *data.draw(histories())[:3]]
    is_harmony = speaks_harmony(tokenizer_with(source))
    if is_harmony:  # Its results, and its words beside calls, follow the specification and not the template.
        turns = [turn for turn in turns if "tool_calls" not in turn[0]]
    has_syntax = is_harmony or format_with(source).replies.syntax is not None
    tools = data.draw(st.sampled_from([None, [READ]])) if has_syntax else None
    messages = for_template(flat(turns))
    # Without a word in it, nothing would show that a part was dropped or moved.
    numbers = count(200)
    for message in messages:
        if message["role"] == "system" and not message["content"]:
            message["content"] = f"word{next(numbers)}x"
        for call in message.get("tool_calls", ()):
            if not words_in(call):
                call["function"]["arguments"] = {"path": f"word{next(numbers)}x"}

    theirs = try_to_render(tokenizer_with(source), messages, tools=tools)
    is_whole = theirs and words_in(theirs) == words_in(messages) and (not tools or "Reads." in theirs)
    if is_whole and late_systems_stay(messages, theirs):
        assert rendered(source, messages, tools=tools) == theirs


def common_words(first, second):
    """The words in the part with which two texts both begin."""
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return words_in("".join(character for character, _ in pairs))


def is_dead_end(source, messages):
    """Whether a chat has words and then calls, which this template takes as two turns only if no answer follows.

    Such a chat gets Transformers' prompt while the template takes it, and its two turns are joined from then on.
    """
    if messages[2]["role"] != "assistant" or "tool_calls" in messages[2] or "tool_calls" not in messages[3]:
        return False
    words_then_calls = for_template([says("user", "a"), says("assistant", "b"), *round_of("a" * 9)])
    answered = [*words_then_calls, says("assistant", "c")]
    tokenizer = tokenizer_with(source)
    return bool(try_to_render(tokenizer, words_then_calls)) and not try_to_render(tokenizer, answered)


@each_template
@settings(max_examples=EXAMPLES)
@given(histories(), st.sampled_from([None, [READ]]))
def test_a_longer_history_begins_as_the_shorter_one(source, turns, tools):
    usual = [says("system", "word100x"), says("user", "word101x")]
    reply = [says("assistant", "word102x"), says("user", "word103x")]
    if "word101x" not in common_words(*(rendered(source, chat, tools=tools) for chat in (usual, usual + reply))):
        pytest.skip("this template moves the system message or the tools to the last turn")

    earlier = [*usual, *flat(turns[:2]), says("user", "word104x")]
    assume(not is_dead_end(source, earlier))
    shorter = rendered(source, earlier, tools=tools)
    longer = rendered(source, earlier + flat(turns[2:]), tools=tools)
    assert common_words(shorter, longer) == words_in(earlier)


def test_rounds_of_calls_keep_their_form_where_turns_must_alternate():
    source = TEMPLATES["has short ids and no words beside calls"]
    text = rendered(source, [says("user", "Go"), *round_of("call_1"), *round_of("call_2")], tools=[READ])
    assert re.findall(r"\[(\w+)\]", text) == ["tools", "user", *["assistant", "tool"] * 2, "assistant"]


def test_parallel_calls_are_paired_with_their_results_where_they_must_come_singly():
    message, first, second = round_of("1", "2")
    message["tool_calls"][1]["function"]["name"] = "list"
    text = rendered(TEMPLATES["takes one call at a time"], [says("user", "Go"), message, second, first])
    assert re.findall(r"read|list|Result \d", text) == ["read", "Result 1", "list", "Result 2"]


@pytest.mark.parametrize(
    "roles, expected",
    [
        (["system", "developer", "user"], "[system]0\n\n1</s>[user]2</s>"),
        (["system", "user", "user"], "[system]0</s>[user]1\n\n2</s>"),
        (["system", "user", "system"], "[system]0</s>[user]1\n\n2</s>"),
        (["user", "assistant", "system"], "[user]0</s>[assistant]1</s>[user]2</s>"),
        (["assistant", "user"], "[user]</s>[assistant]0</s>[user]1</s>"),
    ],
)
def test_turns_that_may_not_follow_each_other_are_joined_or_set_apart(roles, expected):
    messages = [says(role, str(number)) for number, role in enumerate(roles)]
    assert rendered(TEMPLATES["alternates around calls"], messages) == expected + "[assistant]"


def test_a_system_message_that_only_a_last_user_turn_would_carry_is_kept():
    source = template(content="{{ m.content if m.role != 'system' or messages[-1].role == 'user' }}")
    assert "Be brief." in rendered(source, [says("system", "Be brief."), says("user", "Go"), *round_of("1")])


def test_an_empty_message_that_the_template_takes_beside_another_stays_empty_in_a_longer_history():
    is_alone = "loop.previtem.role != 'assistant' and loop.nextitem.role != 'assistant'"
    source = template(refuse_if(f"m.role == 'assistant' and not m.content and {is_alone}"))
    shorter = [says("user", "Go"), says("assistant", "Gone"), says("assistant", ""), says("user", "Again")]
    longer = [*shorter, says("assistant", ""), says("user", "Well?")]
    assert rendered(source, longer).startswith(rendered(source, shorter))


def test_a_result_without_a_call_is_kept():
    source = template(content="{{ m.content if m.role != 'tool' or loop.previtem.tool_calls }}")
    assert "Rain" in rendered(source, [says("user", "Go"), says("tool", "Rain")])


def test_a_role_that_the_template_would_drop_is_refused():
    with pytest.raises(InputError, match="role 'usr'"):
        rendered(template(content="{{ m.content if m.role == 'user' }}"), [says("usr", "Hi")])


def test_openais_other_forms_of_a_message_are_read():
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "refusal", "refusal": "No."}]
    old_call = {"role": "assistant", "content": None, "function_call": {"name": "read", "arguments": "{}"}}
    assert for_template([says("assistant", parts), old_call, {"role": "function", "name": "read", "content": "4"}]) == [
        says("assistant", "No.") | {"reasoning_content": "Hm."},
        says("assistant", "") | {"tool_calls": [{"type": "function", "function": {"name": "read", "arguments": {}}}]},
        says("tool", "4") | {"name": "read"},
    ]


def test_no_call_is_read_where_none_may_be_made():
    _, layout = format_with(template()).render([says("user", "Go")], Settings(tools=[READ], tool_choice="none"))
    assert layout.syntax is None


@pytest.mark.parametrize("asked, given", [("none", "none"), ("minimal", "high"), ("max", "high")])
def test_a_reasoning_effort_becomes_the_nearest_that_the_template_takes(asked, given):
    source = refuse_if("reasoning_effort | default('none') not in ('none', 'high')") + "{{ reasoning_effort }}"
    text = rendered(source + template(), [says("user", "Go")], template_kwargs={"reasoning_effort": asked})
    assert text.startswith(given)
