"""An agent never pays twice: its turns reuse what they share with earlier ones, on every kind of model."""

import json

import pytest

from orbitquant.runtime.engine.budget import Budget
from orbitquant.runtime.engine.prefix_index import common_length
from orbitquant.runtime.support.options import Settings
from tests.text.chats import HI, MANNERS, WEATHER, chat_folder, load, script, tool

# Like Qwen's, it lists the tools first, and keeps the thinking only of the replies since the user's last words.
TEMPLATE = """{%- set last = namespace(question=0) -%}
{%- for m in messages if m.role == 'user' %}{% set last.question = messages.index(m) %}{% endfor -%}
{%- if tools %}[tools]{{ tools | tojson }}{% endif -%}
{%- for m in messages %}[{{ m.role }}]
{%- if m.role == 'assistant' and loop.index0 > last.question %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}{% for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}</s>{% endfor -%}
{%- if add_generation_prompt %}[assistant]<think>{% endif %}"""
KINDS = {
    "dense": ("llama", {}),
    "sliding window": ("gemma4_text", dict(sliding_window=100)),
    "hybrid": ("qwen3_5_text", {}),
}
TOOLS = [tool("write", {"text": {"type": "string"}}, description="Writes a text. " * 70)]
SYSTEM = "Be careful. " * 70
MARKER = "</think>"  # One token, which a model can also spell out letter by letter.


def call(text, colon=": "):
    return f'<tool_call>\n{{"name": "write", "arguments": {{"text"{colon}"{text}"}}}}\n</tool_call>'


@pytest.fixture(scope="module", params=KINDS)
def models(request, tiny, tmp_path_factory):
    """A model that reuses prompts, and the same one without that."""
    family, changes = KINDS[request.param]
    source = tiny(family, max_position_embeddings=8192, **changes)
    folder = chat_folder(source, tmp_path_factory.mktemp("agent") / "model", "hermes")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return load(folder, max_length=8192), load(folder, max_length=8192, prompt_cache=False)


@pytest.fixture
def agent(models, monkeypatch):
    """Starts a conversation. The first of each test finds the cache empty."""
    models[0].scheduler.clear_cache()
    return lambda task, system=SYSTEM, tools=TOOLS: Conversation(models, monkeypatch, system, task, tools)


class Conversation:
    """The client's side of one. Each turn checks the share of reused tokens, and that reuse has changed no bit."""

    def __init__(self, models, monkeypatch, system, task, tools):
        self.model, self._plain = models
        self._monkeypatch = monkeypatch
        self._tools = tools
        self.messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
        self.earlier_ids = []  # Of the previous prompt and reply.
        self.shared = 0

    def turn(self, reply, **settings):
        """Has the model write this reply, and adds it to the history with a result for any call."""
        settings |= dict(tools=self._tools, logprobs=2)
        ids = self.model.prompter.check(self.messages, Settings(**settings), 8192).request.prompt
        script(self._monkeypatch, self.model, reply)
        result = self.model.generate(self.messages, **settings)
        self.shared = common_length(ids, self.earlier_ids)
        assert result.cached_tokens >= 0.98 * self.shared
        if result.cached_tokens:
            afresh = self._plain.generate(ids, max_new_tokens=1, logprobs=2, ignore_eos=True)
            assert result.logprobs[0]["top_logprobs"] == afresh.logprobs[0]["top_logprobs"]

        self.earlier_ids = [*ids, *result.token_ids]
        answer = {"content": result.text, "reasoning": result.reasoning, "tool_calls": result.tool_calls}
        self.messages.append({"role": "assistant", **answer})
        for each in result.tool_calls:
            self.messages.append({"role": "tool", "tool_call_id": each["id"], "content": "Written. " * 12})
        return result

    def says(self, words):
        self.messages.append({"role": "user", "content": words})


def test_rounds_of_calls_are_reused_whole_and_up_to_the_thinking_that_the_next_question_drops(agent):
    main = agent("Fix the bug. " * 10)
    first = main.turn(f"Look.{MARKER}{call('a')}")
    agent("Fix the bug.", system="Write a title.", tools=None).turn(f"{MARKER}A bug")
    for reply in (f"Next.{MARKER}{call('b')}", f"So.{MARKER}Done."):
        earlier = len(main.earlier_ids)
        assert main.turn(reply).cached_tokens == earlier
    main.says("Thanks.")
    main.turn(f"{MARKER}Bye.")
    assert main.shared == first.prompt_tokens - len("<think>")


@pytest.mark.parametrize("steps_in_flight, change", [(1, "respelled call"), (4, "other tokens")])
def test_a_long_reply_is_reused_up_to_where_it_comes_back_otherwise(agent, monkeypatch, steps_in_flight, change):
    main = agent("Write.")
    monkeypatch.setattr(main.model.scheduler.step_queue, "depth", steps_in_flight)
    encode = main.model.prompter.tokenizer.encode_rendered
    thinking = "Hm, so. " * 20 + "Yes."
    if change == "respelled call":
        reply = encode(thinking + MARKER + call("c" * 50, colon=":"))
    else:
        reply = encode(thinking) + encode(MARKER[:3]) + encode(MARKER[3:]) + encode(call("c" * 50))
    first = main.turn(reply)
    main.turn(f"{MARKER}Done.")
    assert len(thinking) <= main.shared - first.prompt_tokens < len(reply) - 50


def test_a_reply_that_its_grammar_ends_is_reused_to_its_end(agent):
    main = agent("Write.")
    main.turn(f"{MARKER}{call('a')}", parallel_tool_calls=False)
    earlier = len(main.earlier_ids)
    assert main.turn(f"{MARKER}Done.").cached_tokens == earlier - 1


def test_conversations_share_an_agents_opening_from_the_second_on_and_outlast_each_other(agent, monkeypatch):
    fit_pools = Budget.fit_pools
    cache = agent("").model.scheduler.decoder.cache

    def fit_and_limit(budget):
        fit_pools(budget)
        for pool in cache.pools:
            if pool.window:
                pool.limit = 22

    monkeypatch.setattr(Budget, "fit_pools", fit_and_limit)
    if cache.snapshots:
        monkeypatch.setattr(cache.snapshots, "_most", 12)

    waiting = agent("Fix the bug.")
    waiting.turn(f"{MARKER}{call('a')}")
    busy = agent("Write the docs.")
    busy.earlier_ids = waiting.earlier_ids
    for _ in range(6):
        busy.turn(f"{MARKER}{call('b')}")
    waiting.turn(f"{MARKER}Done.")
    busy.turn(f"{MARKER}Done.")

    for system, least in ((SYSTEM, 2000), ("It is Monday. " + SYSTEM, 1200)):
        later = agent("Add a flag.", system)
        later.earlier_ids = waiting.earlier_ids
        later.turn(f"{MARKER}No.")
        assert later.shared > least


ARGUMENTS = {"city": 'Montréal <"a">\n/', "days": 3}
SPELLINGS = [
    ARGUMENTS,
    json.dumps(ARGUMENTS),
    json.dumps(ARGUMENTS, ensure_ascii=False, separators=(",", ":")),
    json.dumps(ARGUMENTS, indent=2).replace("/", "\\/").replace("<", "\\u003c"),
]
IN_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
WRITTEN = {
    "no tools": f'<tool_call>[{{"name": "weather", "arguments": {IN_JSON}}}]</tool_call>',
    "hermes": f'<tool_call>\n{{"name": "weather", "arguments": {IN_JSON}}}\n</tool_call>',
    "xml": f"<tool_call>\n<function=weather>\n<parameter=city>\n{ARGUMENTS['city']}\n</parameter>\n<parameter=days>\n3",
    "gemma": f'<|tool_call>call:weather{{city:<|"|>{ARGUMENTS["city"]}<|"|>,days:3}}<tool_call|>',
    "granite": f'<|tool_call|>[{{"name": "weather", "arguments": {IN_JSON}}}]',
    "llama": f'{{"name": "weather", "parameters": {IN_JSON}}}',
    "mistral": f"[TOOL_CALLS]weather[ARGS]{IN_JSON}",
    "mistral list": f'[TOOL_CALLS][{{"name": "weather", "arguments": {IN_JSON}}}]',
}


@pytest.mark.parametrize("manner", MANNERS)
def test_any_spelling_of_a_call_and_of_a_content_gives_the_prompt_that_the_model_would_write(stage, manner):
    def prompt(arguments, content, no_words):
        called = {"id": "a" * 9, "type": "function", "function": {"name": "weather", "arguments": arguments}}
        messages = [
            {"role": "system", "content": content("Be brief.")},
            {"role": "user", "content": content(HI[0]["content"])},
            {"role": "assistant", "content": no_words, "tool_calls": [called]},
            {"role": "tool", "tool_call_id": "a" * 9, "content": content("Rain.")},
        ]
        chat, _ = stage(manner).chat_format.render(messages, Settings(tools=[WEATHER]))
        return chat

    def blocks(text):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]

    forms = [(str, None), (str, ""), (blocks, []), (blocks, blocks(""))]
    [chat] = {prompt(arguments, *form) for arguments, form in zip(SPELLINGS, forms, strict=True)}
    assert f"[assistant]{WRITTEN[manner]}" in chat.text
