"""Tool calls in the chat route's stream, as OpenAI's client gathers them, and that stream's heartbeat."""

import asyncio
import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from orbitquant.runtime.serve.protocols import chat_completions, completions
from orbitquant.runtime.serve.protocols.interface import Post, Waiting
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.bodies.fields import IgnoredFields
from tests.text.chats import HI, chat_folder, load, script
from tests.text.test_tools import OSLO, TOOLS, WRITTEN

ASK = dict(model="org/tiny", messages=HI, tools=TOOLS, seed=1)
each_route = pytest.mark.parametrize(
    "route, fields",
    [(chat_completions, {"messages": HI}), (completions, {"prompt": "Hi"})],
    ids=["chat", "completions"],
)


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return load(chat_folder(tiny(), tmp_path_factory.mktemp("chat") / "model", "xml"))


def gathered(chunks):
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def described(choice):
    return [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls]


def read(route, fields, defaults):
    return route.ENDPOINT.read(Post(fields, 0, "org/tiny", IgnoredFields(), defaults))


def test_each_choices_pieces_gather_to_the_calls_of_the_whole_answer(client, model, monkeypatch):
    script(monkeypatch, model, WRITTEN["xml"][1])
    whole = client.chat.completions.create(n=2, **ASK)
    chunks = list(client.chat.completions.create(n=2, stream=True, **ASK))
    assert list(map(described, gathered(chunks).choices)) == list(map(described, whole.choices))
    assert [choice.finish_reason for choice in gathered(chunks).choices] == ["tool_calls", "tool_calls"]
    pieces = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert max(map(len, pieces)) < len(OSLO[1]["city"])
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * len("Hm.\n</think>")


def test_a_call_that_is_cut_off_is_never_json_and_the_one_before_it_stands(client, model, monkeypatch):
    script(monkeypatch, model, WRITTEN["xml"][1])
    ask = dict(max_tokens=len(WRITTEN["xml"][1]) - 1, **ASK)
    [whole] = client.chat.completions.create(**ask).choices
    [streamed] = gathered(client.chat.completions.create(stream=True, **ask)).choices
    finished, cut = described(streamed)
    assert described(whole) == [finished]
    assert json.loads(finished[2]) == OSLO[1]
    assert cut[1:] == ("clock", "{")
    for choice in (whole, streamed):
        assert choice.finish_reason == "length"
        assert not choice.message.content


@each_route
def test_a_stream_that_waits_sends_comments(route, fields):
    async def waiting():
        yield Waiting()

    async def written():
        return [chunk async for chunk in read(route, fields, Settings()).writer.stream(waiting())]

    assert asyncio.run(written())[-2:] == [": waiting\n\n", "data: [DONE]\n\n"]


@each_route
def test_a_bodys_settings_start_from_the_servers(route, fields):
    settings = read(route, fields | {"top_k": 2}, Settings(temperature=0.3, top_k=9, max_new_tokens=40)).body.settings
    assert (settings.temperature, settings.top_k, settings.max_new_tokens) == (0.3, 2, 40)
