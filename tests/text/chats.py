"""Tiny chat models in each family's manner, and a way to put words in their mouths."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np

import orbitquant
from benchmarks.folders import EOS, byte_tokenizer
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.chat.chat_format import ChatFormat
from orbitquant.runtime.text.constraints.grammar import GrammarCompiler
from orbitquant.runtime.text.replies.parts import Parts
from orbitquant.runtime.text.replies.reply_parser import ReplyParser
from orbitquant.runtime.text.tokens.streaming import Detokenizer
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer

_TURNS = """{%- if tools and LISTS %}[tools]{{ tools | tojson }}{% endif -%}
{%- for m in messages %}[{{ m.role }}]{{ m.content }}
{%- for call in m.tool_calls or [] %}{% set f = call.function %}CALL{% endfor %}</s>{% endfor -%}
{%- if add_generation_prompt %}[assistant]OPENING{% endif %}"""
_JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_TAG_CALL = """<tool_call>
<function={{ f.name }}>
{% for key, value in f.arguments.items() %}<parameter={{ key }}>
{{ value | tojson if value is iterable and value is not string else value }}
</parameter>
{% endfor %}</function>
</tool_call>"""
_GEMMA_MACRO = """{% macro show(value) -%}
{% if value is string %}<|"|>{{ value }}<|"|>
{%- elif value is mapping %}{{ "{" }}{% for key in value | sort %}{{ "," if loop.index0 }}
{{- key }}:{{ show(value[key]) }}{% endfor %}}
{%- elif value is iterable %}[{% for item in value %}{{ "," if loop.index0 }}{{ show(item) }}{% endfor %}]
{%- else %}{{ value | lower if value is boolean else value }}{% endif %}{% endmacro %}"""
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def _template(call="", opening="", lists=True):
    return _TURNS.replace("CALL", call).replace("OPENING", opening).replace("LISTS", str(lists).lower())


# Each has a chat template, and the markers that its tokenizer has as special tokens.
MANNERS = {
    "no tools": (_template(lists=False), []),
    "hermes": (_template(f"<tool_call>\n{_JSON_CALL}\n</tool_call>", _SWITCH), ["<tool_call>", "</think>"]),
    "xml": (_template(_TAG_CALL, "{{ '<think>\\n' }}"), []),
    "gemma": (
        _GEMMA_MACRO
        + _template("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>", "{# <channel|> #}"),
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    ),
    "granite": ("<|start_of_role|>" + _template(f"<|tool_call|>[{_JSON_CALL}]"), ["<|tool_call|>"]),
    "llama": (_template(_JSON_CALL.replace('"arguments"', '"parameters"')), ["<|python_tag|>"]),
    "mistral": (
        _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "{# [THINK][/THINK] #}"),
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
    ),
    "mistral list": (_template(f"[TOOL_CALLS][{_JSON_CALL}]"), ["[TOOL_CALLS]"]),
}

# It has the rules of gpt-oss's: one system message, one call to a turn, quoted results, and simple types only.
HARMONY_TEMPLATE = """<|start|>system<|message|>Effort: {{ reasoning_effort | default("medium") }}<|end|>
{%- set instructions = messages[0].content if messages[0].role == "system" else "" %}
{%- if instructions or tools %}<|start|>developer<|message|>{{ instructions }}
{%- for tool in tools or [] %}{{ "\\n// " + tool.function.description + "\\n" + tool.function.name }}
{%- for key, schema in tool.function.parameters.properties.items() %}
{{- "\\n// " + schema.description if schema.description }}{{ "\\n" + key }}: {{ schema.type or "any" }}
{{- " = " + schema.default if schema.enum and schema.default is defined }}
{%- endfor %}{% endfor %}<|end|>{% endif %}
{%- for m in messages %}
{%- if m.role == "user" %}<|start|>user<|message|>{{ m.content }}<|end|>
{%- elif m.role == "tool" -%}
<|start|>functions.{{ m.name }} to=assistant<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>
{%- elif m.role == "assistant" %}
{%- if "<|channel|>" in m.content ~ m.thinking or (m.tool_calls and m.content and m.thinking) %}
{{- raise_exception("refused") }}
{%- elif m.tool_calls %}
{%- set answers = messages[loop.index:] | selectattr("role", "eq", "assistant") | rejectattr("tool_calls") | list %}
{%- if (m.content or m.thinking) and not answers -%}
<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
{%- endif %}{% set f = m.tool_calls[0].function -%}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>
{%- else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
{%- endif %}{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
ALL_MANNERS = MANNERS | {"harmony": (HARMONY_TEMPLATE, HARMONY_TOKENS)}
HI = [{"role": "user", "content": "Hi"}]


def tool(name, properties, **keys):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **keys}}


WEATHER = tool("weather", {"city": {"type": "string"}, "days": {"type": "integer"}})
CLOCK = tool("clock", {})


def chat_folder(source, target, manner, **tokenizer_settings):
    shutil.copytree(source, target)
    tokenizer, (template, markers) = byte_tokenizer(), ALL_MANNERS[manner]
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(target)
    path = target / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | tokenizer_settings))
    return target


class Stage:
    """A chat template's grammars and parser, without a model. Its tokenizer has a token for each byte."""

    def __init__(self, folder, template, markers):
        inner = byte_tokenizer()
        inner.add_tokens(markers, special_tokens=True)
        inner.chat_template = template
        inner.save_pretrained(folder)
        self.tokenizer = Tokenizer({path.name: path for path in folder.iterdir()})
        self.chat_format = ChatFormat(self.tokenizer)
        self._compiler = GrammarCompiler(self.tokenizer, self.tokenizer.size, [EOS], self.chat_format.replies.markers)

    def prepare(self, messages=HI, **options):
        """The layout of the reply, and a matcher at its start, or None if the reply is free."""
        settings = Settings(**options)
        layout = self.chat_format.render(messages, settings)[1]
        lark = layout.grammar(settings)
        return layout, lark and self._compiler.constraint(lark, layout.begun, [EOS])()

    def reply(self, text, messages=HI, **options):
        """The parts of a reply that the model writes and then ends, or None if the grammar does not let it."""
        layout, matcher = self.prepare(messages, **options)
        tokens = self.tokenizer.encode_rendered(text)
        if matcher and not self.follows(matcher, [*tokens, EOS]):
            return None
        parser = layout.parser() or ReplyParser(layout)
        detokenizer = Detokenizer(self.tokenizer, (), {**layout.markers, **self.chat_format.replies.markers})
        pieces = [parser.push(detokenizer.push(token)) for token in tokens] + [parser.finish(was_cut=False)]
        return Parts(
            "".join(piece.text for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            [(call.name, json.loads(call.arguments)) for piece in pieces for call in piece.calls],
        )

    def allowed_tokens(self, matcher):
        words = np.zeros(self.tokenizer.size // 32 + 1, np.int32)
        matcher.write_mask(words)
        return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))

    def follows(self, matcher, tokens):
        """Moves the matcher past all these tokens if it allows them, or else past none."""
        for count, token in enumerate(tokens):
            if token not in self.allowed_tokens(matcher):
                if count:
                    matcher.rewind(count)
                return False
            matcher.accept(token)
        return True


def load(folder, **options):
    return orbitquant.load(folder, **dict(calibration="none", max_length=2048, threads=1) | options)


class _Script:
    """Allows only the given tokens, and fails if the request's own grammar would not allow one."""

    def __init__(self, tokens, make_grammar):
        self._script, self._place, self._grammar = tokens, 0, make_grammar and make_grammar()

    def write_mask(self, words):
        token = self._script[self._place]
        if self._grammar:
            self._grammar.write_mask(allowed := np.zeros_like(words))
            if not allowed[token // 32] >> token % 32 & 1:
                raise orbitquant.InputError(f"the grammar forbids the script at token {self._place}")
        words.view(np.uint32)[token // 32] = 1 << token % 32

    def accept(self, token):
        self._place += 1
        if self._grammar:
            self._grammar.accept(token)

    @property
    def is_complete(self):
        return bool(self._grammar and self._grammar.is_complete)

    def forced_tokens(self):
        return []

    def rewind(self, count):
        self._place -= count
        if self._grammar:
            self._grammar.rewind(count)


def script(monkeypatch, model, *replies):
    """Has the model write these replies, in turn. Each is a text or its ids, and the last is repeated."""
    reply, pending = type(model)._reply, list(replies)

    def scripted(prompt, settings):
        made = reply(model, prompt, settings)
        text = pending.pop(0) if len(pending) > 1 else pending[0]
        ids = model.prompter.tokenizer.encode_rendered(text) if isinstance(text, str) else text
        tokens = [*ids, EOS]
        made.request = replace(made.request, constraint=partial(_Script, tokens, made.request.constraint))
        return made

    monkeypatch.setattr(model, "_reply", scripted, raising=False)


def calls(result):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in result.tool_calls]
