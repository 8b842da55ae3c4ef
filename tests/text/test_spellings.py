"""A grammar allows every valid value, however the model spells it, and nothing that is invalid.

Set ORBITQUANT_TEST_TEMPLATES to a folder of real chat templates (*.jinja) to check their calls too.
"""

import json
import os
import random
import re
from functools import cache
from pathlib import Path

import jsonschema
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from orbitquant import InputError
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.replies.reply_parser import ReplyParser
from tests.text.chats import HI, MANNERS, Stage, tool

_FOLDER = os.environ.get("ORBITQUANT_TEST_TEMPLATES")
ALL_REAL_TEMPLATES = sorted(map(str, Path(_FOLDER).glob("*.jinja"))) if _FOLDER else []
REAL_HARMONY_TEMPLATES = [path for path in ALL_REAL_TEMPLATES if "<|channel|>" in Path(path).read_text()]
REAL_TEMPLATES = [path for path in ALL_REAL_TEMPLATES if path not in REAL_HARMONY_TEMPLATES]
EXAMPLES = 40 if _FOLDER else 10
_END_OF_TURN = re.compile(r"</s>|<\|(?:im_end|eot_id|end\w*)\|>|<\|tool_response>|<turn\|>|<end_of_turn>")
NOTATIONS = ["hermes", "xml", "gemma"]

_AWKWARD = ["\n", '"', "\\", " ", "é", "😀", "\x7f", "/", "}", "]", ":", ",", "<", "True", "1", "</think>", "<think>"]
_AWKWARD += ["\n</tool_call>", "<tool_call|>", "\n</parameter>\n", "</function>.", "[TOOL_CALLS]", '<|"']
_CHARACTERS = st.characters(codec="utf-8", exclude_characters="\ufdd0\ufdd1")
# No notation without escapes can hold the very text that ends its strings.
TEXTS = (
    st.lists(st.sampled_from(_AWKWARD) | _CHARACTERS, max_size=5)
    .map("".join)
    .filter(lambda text: not re.search(r'</parameter>\s*</function>|<\|"\|>', text))
)
KEYS = st.sampled_from(["a", "B", "c d", "ü", "xml:lang", "e>f", "0"])
FLOATS = st.floats(-1e30, 1e30)


def _fixed(schema):
    return lambda value: (schema, value)


# Each is a schema and a value that fits it.
_LEAVES = st.one_of(
    TEXTS.map(_fixed({"type": "string"})),
    TEXTS.map(lambda text: ({"type": "string", "minLength": len(text), "maxLength": len(text) + 1}, text)),
    TEXTS.map(lambda text: ({"type": "string", "pattern": r"^x[\s\S]*"}, "x" + text)),
    TEXTS.map(lambda text: ({"enum": [text, "other"]}, text)),
    TEXTS.map(lambda text: ({"description": "untyped"}, "x" + text)),
    st.dates().map(lambda date: ({"type": "string", "format": "date"}, date.isoformat())),
    st.booleans().map(_fixed({"type": "boolean"})),
    st.integers().map(lambda number: ({"type": "integer", "minimum": number, "exclusiveMaximum": number + 9}, number)),
    FLOATS.map(_fixed({"type": "number"})),
    st.lists(FLOATS, min_size=3, max_size=3)
    .map(sorted)
    .map(lambda three: ({"type": "number", "minimum": three[0], "maximum": three[2]}, three[1])),
)


def _object(members):
    schema = {"type": "object", "properties": {key: members[key][0] for key in sorted(members)}}
    return schema | {"required": sorted(members)[::2]}, {key: value for key, (_, value) in members.items()}


def _array(items):
    schema = {"type": "array", "items": {"anyOf": [schema for schema, _ in items]}, "minItems": len(items)}
    return schema, [value for _, value in items]


def _compounds(inner):
    return st.one_of(
        st.dictionaries(KEYS, inner, max_size=3).map(_object),
        st.lists(inner, min_size=1, max_size=3).map(_array),
        inner.map(lambda pair: ({"anyOf": [pair[0], {"type": "null"}]}, pair[1])),
        inner.map(lambda pair: ({"anyOf": [pair[0], {"type": "null"}]}, None)),
        inner.map(lambda pair: ({"type": "object"}, {"any key": pair[1]})),
    )


VALUES = st.recursive(_LEAVES, _compounds, max_leaves=4)
ARGUMENTS = st.dictionaries(KEYS, VALUES, max_size=3).map(_object)


def examples(count):
    """Shrinking a failure would take minutes, since each example compiles a grammar."""
    return settings(max_examples=count, phases=[Phase.generate])


def function(schema, **keys):
    return {"type": "function", "function": {"name": "f", "description": "", "parameters": schema, **keys}}


@pytest.fixture(scope="module")
def any_stage(stage, tmp_path_factory):
    markers = sorted({marker for _, markers in MANNERS.values() for marker in markers})

    @cache
    def make(name):
        if name in MANNERS:
            return stage(name)
        template = Path(name).read_text()
        return Stage(tmp_path_factory.mktemp("stage"), template, [marker for marker in markers if marker in template])

    return make


def printed_call(stage, arguments):
    """A call as the chat template prints it. It is what stands between the words before it and the end of its turn."""
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": arguments}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    turns.append({"role": "tool", "tool_call_id": call["id"], "content": "done"})
    chat, layout = stage.chat_format.render(
        [{"role": "user", "content": "Zq"}, *turns], Settings(tools=[tool("f", {})])
    )
    text = chat.text.partition("Zq")[2].replace("\ufdd0", "")
    syntax = layout.syntax
    start = re.search(f"{syntax.trigger(layout.tools)}|{syntax.unmarked_trigger or '(?!)'}", text).start()
    return _END_OF_TURN.split(text[start:])[0]


@pytest.mark.parametrize("name", [*MANNERS, *REAL_TEMPLATES])
@examples(EXAMPLES)
@given(ARGUMENTS, st.booleans())
def test_a_valid_call_as_the_template_prints_it_is_allowed_and_read_back(any_stage, name, example, strict):
    schema, arguments = example
    stage = any_stage(name)
    written = printed_call(stage, arguments)
    parts = stage.reply(written, tools=[function(schema, strict=strict)], think=False)
    assert parts is not None, written
    assert (parts.calls, parts.text) == ([("f", arguments)], "")


@examples(3 * EXAMPLES)
@given(VALUES, st.booleans(), st.sampled_from([None, 2, 4, "\t"]), st.sampled_from([(",", ":"), (", ", ": ")]))
def test_a_valid_answer_is_allowed_in_any_spelling(stage, example, is_ascii, indent, separators):
    schema, value = example
    written = json.dumps(value, ensure_ascii=is_ascii, indent=indent, separators=separators)
    if is_ascii:
        written = written.replace("/", r"\/")
    assert stage("no tools").reply(written, json_schema=schema).text == written


@pytest.mark.parametrize("manner", NOTATIONS)
@examples(EXAMPLES)
@given(ARGUMENTS, st.integers(0, 999))
def test_whatever_a_strict_tools_grammar_allows_is_a_valid_call(stage, manner, example, seed):
    schema = example[0]
    stage = stage(manner)
    ask = dict(tools=[function(schema, strict=True)], tool_choice="required", parallel_tool_calls=False, think=False)
    layout, matcher = stage.prepare(**ask)
    draw = random.Random(seed)
    # A string or a list would seldom end by chance.
    endings = ["</parameter><parameter=", "\n</parameter>\n</function>", '<|"|>', '"', "]", "}"]
    tokens = []
    while not matcher.is_complete:
        wanted = stage.tokenizer.encode_rendered(draw.choice(endings))
        if draw.random() < 0.3 or not stage.follows(matcher, wanted):
            wanted = [draw.choice(stage.allowed_tokens(matcher).tolist())]
            matcher.accept(wanted[0])
        tokens += wanted
        assume(len(tokens) < 1000)
    written = b"".join(stage.tokenizer.token_bytes(tokens)).decode()
    calls = ReplyParser(layout).push(written).calls
    assert len(calls) == 1, written
    jsonschema.validate(json.loads(calls[0].arguments), schema)


def test_a_control_character_in_a_bare_key_is_no_whitespace(stage):
    arguments = {"a": {"b:\x1e1": 2}}
    written = printed_call(stage("gemma"), arguments)
    assert stage("gemma").reply(written, tools=[tool("f", {"a": {"type": "object"}})]).calls == [("f", arguments)]


_RECORD = {"properties": {"a": {"type": "integer"}, "b": {}, "c": {}}, "required": ["b"]}
_TREE = {"type": "object", "properties": {"next": {"$ref": "#"}}, "additionalProperties": False}
_CHAIN = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]}
_PETS = [{"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]} for kind in ("cat", "dog")]


@pytest.mark.parametrize(
    "schema, valid, invalid",
    [
        ({"type": "string"}, [r'"Montr\u00e9al"', r'"\uD83D\ude00\/"'], [r'"\ud83d"', '"\n"']),
        ({"pattern": r"^\p{L}+$", "maxLength": 2}, [r'"\u00e9\u0061"', '"éa"'], [r'"\u00d7"', '"abc"']),
        ({"pattern": "(^a|b$)"}, ['"ax"', '"xb"'], ['"xa"', '"bx"']),
        ({"pattern": "^(^a$|(?i:b)c$)$"}, ['"a"', '"Bc"'], ['"xa"', '"ax"', '"bC"']),
        ({"pattern": r"(?i)^a{2,}\d$"}, ['"aA1"'], ['"a1"', '"aa٣"']),
        ({"enum": ["é/", 1.5, None]}, [r'"\u00E9\/"', "1.50", "1.5e0", "null"], ['"e/"', "1.6", "true"]),
        ({"const": {"a": [1], "b": 2}}, ['{"b":2,\r\n"a":[ 1 ]}'], ['{"a": [1]}', '{"a": [], "b": 2}']),
        ({"exclusiveMinimum": 0, "maximum": 1}, ["1e-05", "1.0", "9.9E-1"], ["0", "-0.0", "1.1e0", "1e1"]),
        ({"minimum": -250, "maximum": -0.02}, ["-2.5e+02", "-2e-2", "-3"], ["-2.51e2", "-1.9e-2", "-1e-3", "0"]),
        ({"maximum": 1.7976931348623157e308}, ["1.5e308", "-7"], ["1.8e308"]),
        ({"type": "integer", "multipleOf": 5, "maximum": 20}, ["15", "-5"], ["7", "25"]),
        ({"format": "ipv6"}, ['"::1"', '"fe80::a:1.2.3.4"'], ['"1::2::3"']),
        ({"format": "date-time"}, ['"2024-02-29T23:59:00+01:00"'], ['"2023-02-29T00:00:00Z"']),
        (_RECORD, ['{"c":1,"x":1,"b":1,"a":1}'], ['{"a":1}', '{"b":1,"b":1}', r'{"b":1,"\u0061":"x"}']),
        (_RECORD | {"minProperties": 2, "maxProperties": 2}, ['{"c":1,"b":1}'], ['{"b":1}', '{"a":1,"c":1,"b":1}']),
        ({"allOf": [_RECORD, {"required": ["c"]}]}, ['{"c":1,"b":1}'], ['{"b":1}']),
        ({"patternProperties": {"^x": {"const": 1}}, "additionalProperties": False}, ['{"xy":1}'], ['{"y":1}']),
        (
            {"prefixItems": [{"const": 1}], "items": {"const": 2}, "maxItems": 3},
            ["[]", "[1,2,2]"],
            ["[2]", "[1,2,2,2]"],
        ),
        (_TREE, ['{"next":{"next":{}}}'], ['{"next":1}']),
        (_CHAIN, ['{"next":{"next":{"next":null}}}'], ['{"next":{"next":{}}}']),
        ({"oneOf": _PETS}, ['{"age":1,"kind":"dog"}'], ['{"kind":"cow"}']),
    ],
    ids=lambda value: str(value)[:30],
)
def test_each_keyword_allows_its_values_and_no_others(stage, schema, valid, invalid):
    allowed = [text for text in valid + invalid if stage("no tools").reply(text, json_schema=schema)]
    assert allowed == valid


@pytest.mark.parametrize("required", [0, 600])
def test_an_object_may_have_hundreds_of_properties(stage, required):
    keys = [f"key{number}" for number in range(600)]
    properties = {key: {"type": "string", "maxLength": 1 + number} for number, key in enumerate(keys)}
    schema = {"type": "object", "properties": properties, "required": keys[:required], "additionalProperties": False}
    written = json.dumps(dict.fromkeys(keys if required else ["key599", "key7", "key300"], ""))
    assert stage("no tools").reply(written, json_schema=schema).text == written
    assert stage("no tools").reply('{"key7": "", "key7": ""}', json_schema=schema) is None


def test_a_long_constant_is_followed_without_tokenizing_all_that_lies_ahead(stage):
    stage = stage("no tools")
    constant = "Some words. " * 5000 + "End."
    begun = [*HI, {"role": "assistant", "content": '"' + constant.removesuffix("nd.")}]
    assert stage.reply('nd."', begun, json_schema={"const": constant}, continue_final_message=True).text == 'nd."'
    matcher = stage.prepare(json_schema={"const": constant})[1]
    matcher.accept(stage.tokenizer.encode_rendered('"')[0])
    assert len(matcher.forced_tokens()) < 100


@pytest.mark.parametrize(
    "hint, value, cause",
    [
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"a": 1}, "propertyNames"),
        ({"type": "array", "uniqueItems": True}, [1], "uniqueItems"),
        ({"type": "array", "oneOf": [{"maxItems": 3}, {"minItems": 2}]}, [1], "oneOf"),
        ({"type": "string", "format": "path"}, "a", "format"),
        ({"type": "string", "pattern": "^(?!x).*$"}, "a", "look-around"),
        ({"type": "string", "pattern": r"\ba\b"}, "a", "word boundary"),
        ({"type": "string", "pattern": "(a"}, "a", "malformed"),
        ({"type": "string", "pattern": "^aa$", "maxLength": 1}, "a", "pattern"),
        ({"type": "string", "required": True, "minLength": "1"}, "a", "required"),
        ({"type": "string", "$ref": "https://example.org/a.json"}, "a", "ref"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_enforced_is_ignored_unless_it_is_strict(stage, hint, value, cause):
    for manner in NOTATIONS:
        written = printed_call(stage(manner), {"a": value})
        assert stage(manner).reply(written, tools=[tool("f", {"a": hint})], think=False).calls == [("f", {"a": value})]
        with pytest.raises(InputError, match=f"'f'.*{cause}.*\"strict\": false"):
            stage(manner).prepare(tools=[tool("f", {"a": hint}, strict=True)])
    stage = stage("no tools")
    assert stage.reply(json.dumps(value), json_schema=hint, strict_schema=False)
    assert not stage.reply("7", json_schema=hint, strict_schema=False)
    with pytest.raises(InputError, match=cause):
        stage.prepare(json_schema=hint)
