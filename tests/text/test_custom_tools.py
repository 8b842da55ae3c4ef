"""A custom tool's input follows its grammar, however the model's family spells a string."""

import json
import random
import re

import lark
import pytest

from benchmarks.folders import EOS
from orbitquant import InputError
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.bodies.fields import IgnoredFields
from orbitquant.runtime.text.bodies.openai_body import read_chat_body
from tests.text.chats import HI, MANNERS, WEATHER, calls, chat_folder, load, script

EDITS = r"""start: opening edit+ closing
opening: "=== Edits" LF
closing: "=== Done" LF?

edit: creation | removal | revision
creation: "=== New: " path LF new_line+
removal: "=== Drop: " path LF
revision: "=== Change: " path LF (place | changed_line)+

path: /(.+)/
new_line: "+" /(.*)/ LF -> line
place: ("@" | "@ " /(.+)/) LF
changed_line: ("+" | "-" | " ") /(.*)/ LF

%import common.LF
"""
LISTS = r"""?start: value  // A list may hold lists.
value: "[" [value ("," value)*] "]"
    | QUOTED
    | value "<" INT
    | "nil"i
QUOTED: /'[^'\n]*'/
%import common (INT, WS)
%ignore WS
"""
DATE = r"^(?P<day>\d\d?)\t(?i:jan|f[eé]b)( \w+)?$"

PATCH = '=== Edits\n=== New: é "😀".py\n+print("a\\n")\t</a>\n+\n=== Change: b\n@\n-x\r\n y\n=== Done'
NESTED = "[ 'a\"\\\t😀</a>',\n\t[NIL < 2, []] ]\n"
NOTATIONS = ["hermes", "xml", "gemma"]  # A JSON string, a tag, and quotes without escapes.


def custom(definition, syntax="lark", **keys):
    grammar = {"syntax": syntax, "definition": definition}
    return {"type": "custom", "custom": {"name": "edit", "format": {"type": "grammar", "grammar": grammar}, **keys}}


def written(manner, text, *, ensure_ascii=False):
    """A call of the tool `edit`, as a model of this manner writes it."""
    arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii)
    call = f'{{"name": "edit", "arguments": {arguments}}}'
    tags = f"<function=edit>\n<parameter=input>\n{text}\n</parameter>\n</function>"
    return {
        "no tools": f"<tool_call>[{call}]</tool_call>",
        "hermes": f"<tool_call>\n{call}\n</tool_call>",
        "xml": f"</think>\n\n<tool_call>\n{tags}\n</tool_call>",
        "gemma": f'<|tool_call>call:edit{{input:<|"|>{text}<|"|>}}<tool_call|>',
        "granite": f"<|tool_call|>[{call}]",
        "llama": f'{{"name": "edit", "parameters": {arguments}}}',
        "mistral": f"[TOOL_CALLS]edit[ARGS]{arguments}",
        "mistral list": f"[TOOL_CALLS][{call}]",
    }[manner]


def passes(stage, manner, tool, text, **spelling):
    """Whether a model may call the tool with this input of its own accord. If so, the input must arrive unchanged."""
    reply = stage(manner).reply(written(manner, text, **spelling), tools=[WEATHER, tool])
    if reply is None:
        return False
    assert reply.calls == [("edit", {"input": text})]
    return True


@pytest.mark.parametrize("manner", MANNERS)
def test_only_an_input_that_fits_the_grammar_can_be_written(stage, manner):
    edits = custom(EDITS, strict=False)
    assert passes(stage, manner, edits, PATCH)
    assert passes(stage, manner, edits, PATCH + "\n")
    assert not passes(stage, manner, edits, PATCH.replace("\n+\n", "\n\n"))
    assert not passes(stage, manner, edits, PATCH.removesuffix("\n=== Done"))


@pytest.mark.parametrize("manner", NOTATIONS)
def test_a_recursive_grammar_is_enforced(stage, manner):
    assert passes(stage, manner, custom(LISTS), NESTED)
    assert passes(stage, manner, custom(LISTS), "[" * 40 + "]" * 40)
    assert not passes(stage, manner, custom(LISTS), "[[]")
    assert not passes(stage, manner, custom(LISTS), "['a\nb']")


@pytest.mark.parametrize("manner", NOTATIONS)
def test_a_regular_expression_must_match_the_whole_input(stage, manner):
    assert passes(stage, manner, custom(DATE, "regex"), "12\tFÉb süß")
    assert not passes(stage, manner, custom(DATE, "regex"), "123\tjan")
    assert not passes(stage, manner, custom(DATE, "regex"), "12\tjan\n")


def test_any_character_may_be_written_as_its_escape(stage):
    assert passes(stage, "hermes", custom(EDITS), PATCH, ensure_ascii=True)
    assert passes(stage, "hermes", custom(LISTS), NESTED, ensure_ascii=True)


def test_an_escape_counts_as_the_character_that_it_stands_for(stage):
    call = written("hermes", PATCH)
    assert stage("hermes").reply(call.replace(r"\n", r"\u000A", 2), tools=[custom(EDITS)]).calls
    assert stage("hermes").reply(call.replace(".py", r"\u000a.py"), tools=[custom(EDITS)]) is None


@pytest.mark.parametrize("manner, ending", [("xml", "</parameter></function>"), ("gemma", '<|"|>')])
def test_a_closing_marker_never_cuts_an_input_short(stage, manner, ending):
    assert not passes(stage, manner, custom(EDITS), PATCH.replace("</a>", ending))
    nested_text = custom('start: "(" start ")" | /[^()]+/')
    assert passes(stage, manner, nested_text, f"((a\n{ending}b))")
    assert not passes(stage, manner, nested_text, f"a\n{ending}b")


def test_a_model_whose_own_calls_cannot_be_constrained_is_asked_for_ours(tiny, tmp_path, monkeypatch):
    fields = {"tool_calls": {"open": "<do>", "close": "</do>", "content": "json"}, "content": {}}
    response_template = {"start_anchor": "[assistant]", "fields": fields}
    folder = chat_folder(tiny(), tmp_path / "model", "hermes", response_template=response_template)
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("tool_call>", "do>"))
    model = load(folder)
    script(monkeypatch, model, written("no tools", "a"), written("no tools", "b"))
    assert calls(model.generate(HI, tools=[custom("a", "regex")])) == [("edit", {"input": "a"})]
    with pytest.raises(InputError, match="forbids"):
        model.generate(HI, tools=[custom("a", "regex")])


def _random_input(stage, manner, tool, seed):
    """The input of a call that is drawn at random from the masks. It leans to the signs that end something."""
    options = dict(tools=[tool], tool_choice="required", parallel_tool_calls=False)
    _, matcher = stage.prepare(**options)
    before_input = re.match(r'(?s).*?input(": "|>|:<\|"\|>)', written(manner, ""))[0]
    tokens = stage.tokenizer.encode_rendered(before_input)
    assert stage.follows(matcher, tokens)
    favourites = stage.tokenizer.encode_rendered("\n\\n\"'</]=Do")
    generator = random.Random(seed)
    while not matcher.is_complete:
        allowed = stage.allowed_tokens(matcher).tolist()
        favoured = [token for token in favourites if token in allowed]
        tokens.append(generator.choice(favoured if favoured and generator.random() < 0.4 else allowed))
        matcher.accept(tokens[-1])
    text = b"".join(stage.tokenizer.token_bytes([token for token in tokens if token != EOS])).decode()
    [(_, arguments)] = stage.reply(text, **options).calls
    return arguments["input"]


@pytest.mark.parametrize("manner", NOTATIONS)
@pytest.mark.parametrize("definition", [EDITS, LISTS], ids=["edits", "lists"])
def test_lark_itself_parses_whatever_the_masks_allow(stage, manner, definition):
    # Lark wants a terminal to be at least one character long.
    parser = lark.Lark(definition.replace("/(.*)/", "/.+/?"))
    for seed in range(4):
        assert parser.parse(_random_input(stage(manner), manner, custom(definition), seed))


@pytest.mark.parametrize("manner", NOTATIONS)
def test_a_random_models_call_fits_the_grammar(chat_model, manner):
    pattern = r'([a-cé"\\]{1,3}\n){2}[<\t]'
    choice = {"type": "custom", "custom": {"name": "edit"}}
    options = dict(tool_choice=choice, parallel_tool_calls=False, think=False, temperature=2, seed=1)
    [(name, arguments)] = calls(chat_model(manner).generate(HI, tools=[WEATHER, custom(pattern, "regex")], **options))
    assert name == "edit"
    assert re.fullmatch(pattern, arguments["input"])


@pytest.mark.parametrize(
    "definition, valid, invalid",
    [
        ('start: "a"~2..3 "b"~2 "c"{,1}', "aabb", "abb"),
        ('start: ("0".."3")+ [X]\nX.2: "x"', "03x", "04"),
        ('!start: _a-b\n\n# No more.\n_a-b: "#" "//" -> sign\n  // Or:\n  |', "#//", "#"),
        ("start: /a.\\/\\x{e9}/is", "A\n/É", "A\n/e"),
        (
            'start: N " " S\n%import common.SIGNED_NUMBER -> N\n%import common.ESCAPED_STRING -> S',
            '-.5e3 "\\""',
            '1 """',
        ),
        ('\ufeffstart: a\r\n\r\n  a: "x"\r\n    | "y"\r\n', "y", "xy"),
        ('start: A+\nA: "a" "b"\n%ignore " "', " ab  ab ", "a b"),
        ('start: /[a-z]+/ "s"', "ss", "s"),
    ],
)
def test_larks_notation_is_understood(stage, definition, valid, invalid):
    assert passes(stage, "hermes", custom(definition), valid)
    assert not passes(stage, "hermes", custom(definition), invalid)


@pytest.mark.parametrize("keys", [{}, {"format": {"type": "text"}}])
def test_a_custom_tool_without_a_grammar_takes_any_text(stage, keys):
    assert passes(stage, "xml", {"type": "custom", "custom": {"name": "edit", **keys}}, "12")


@pytest.mark.parametrize("manner", ["no tools", "hermes"])
def test_the_model_is_shown_a_function_with_the_grammar_in_its_description(stage, manner):
    chat, _ = stage(manner).chat_format.render(HI, Settings(tools=[custom(EDITS, description="Edits files.")]))
    [shown], _ = json.JSONDecoder().raw_decode(chat.text, chat.text.index("[{"))
    assert shown["function"]["description"].startswith("Edits files.")
    assert shown["function"]["description"].endswith(EDITS)
    assert shown["function"]["parameters"]["required"] == ["input"]


@pytest.mark.parametrize(
    "tool, reason",
    [
        (custom('begin: "a"'), "does not define 'start'"),
        (custom("start: other"), "does not define 'other'"),
        (custom('start: "a"\nstart: "b"'), "in line 2, it defines 'start' a second time"),
        (custom('\nstart: ("a"\n'), "in line 2, it breaks off"),
        (custom('start: "a" | b\nb: "b" b'), "its rule 'b' can never end"),
        (custom("start: %json {}"), "'%json' is out of place or not supported"),
        (custom("start[lazy]: /a/"), "is out of place"),
        (custom("%import python.NAME"), "other than common"),
        (custom("start: /a.*?b/"), "lazy quantifier"),
        (custom('start: "\\ud800"'), "unknown escape"),
        (custom("a(?=b)", "regex"), "look-around"),
        (custom("a$b", "regex"), "anchor"),
        (custom("[a-z&&[^b]]", "regex"), "unescaped"),
        (custom("start: " + "(" * 33 + '"a"' + ")" * 33), "more than 32 deep"),
        (custom("".join(f'r{number}: "a"\n' for number in range(1001))), "more than 1,000 rules"),
        (custom("".join(f"[{number}]" for number in range(201)), "regex"), "more than 200 different"),
        (custom("#" * 64_001), "more than 64,000 characters"),
        (custom("a", "ebnf"), "lark or regex"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_by_the_tools_name(stage, tool, reason):
    with pytest.raises(InputError, match=f"^the \\w+ of the tool 'edit' .*{reason}.*\\Z"):
        stage("hermes").prepare(tools=[WEATHER, tool])


def test_the_chat_route_refuses_a_custom_tool_by_name():
    with pytest.raises(InputError, match="'edit' is a custom tool"):
        read_chat_body({"messages": HI, "tools": [custom(EDITS)]}, Settings(), IgnoredFields())
