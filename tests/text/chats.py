"""Tiny chat models in each family's manner, and a way to put words in their mouths."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np

import orbitquant
from benchmarks.folders import EOS, byte_tokenizer

_TURNS = """{%- if tools and LISTS %}[tools]{{ tools | tojson }}{% endif -%}
{%- for m in messages %}[{{ m.role }}]{{ m.content }}
{%- for call in m.tool_calls or [] %}{% set f = call.function %}CALL{% endfor %}</s>{% endfor -%}
{%- if add_generation_prompt %}[assistant]OPENING{% endif %}"""
_JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def _template(call="", opening="", lists=True):
    return _TURNS.replace("CALL", call).replace("OPENING", opening).replace("LISTS", str(lists).lower())


# Each has a chat template, and the markers that its tokenizer has as special tokens.
MANNERS = {
    "no tools": (_template(lists=False), []),
    "hermes": (_template(f"<tool_call>\n{_JSON_CALL}\n</tool_call>", _SWITCH), ["<tool_call>", "</think>"]),
    "xml": (_template("<tool_call>\n<function={{ f.name }}>{{ f.arguments }}", "{{ '<think>\\n' }}"), []),
    "gemma": (
        _template("<|tool_call>call:{{ f.name }}{{ f.arguments }}<tool_call|>", "{# <channel|> #}"),
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    ),
    "granite": ("<|start_of_role|>" + _template(f"<|tool_call|>[{_JSON_CALL}]"), ["<|tool_call|>"]),
    "llama": (_template(_JSON_CALL.replace('"arguments"', '"parameters"')), ["<|python_tag|>"]),
}
HI = [{"role": "user", "content": "Hi"}]


def tool(name, properties, **keys):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **keys}}


WEATHER = tool("weather", {"city": {"type": "string"}, "days": {"type": "integer"}})
CLOCK = tool("clock", {})


def chat_folder(source, target, manner, **tokenizer_settings):
    shutil.copytree(source, target)
    tokenizer, (template, markers) = byte_tokenizer(), MANNERS[manner]
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(target)
    path = target / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | tokenizer_settings))
    return target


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
    """Has the model write these replies, in turn. The last is repeated."""
    reply, pending = type(model)._reply, list(replies)

    def scripted(prompt, settings):
        made = reply(model, prompt, settings)
        text = pending.pop(0) if len(pending) > 1 else pending[0]
        tokens = [*model.prompter.tokenizer.encode_rendered(text), EOS]
        made.request = replace(made.request, constraint=partial(_Script, tokens, made.request.constraint))
        return made

    monkeypatch.setattr(model, "_reply", scripted, raising=False)


def calls(result):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in result.tool_calls]
