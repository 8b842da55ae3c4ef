"""A call's arguments are given out as they are written, and no part of a call passes for the whole."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orbitquant.errors import GrammarError
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.replies.arguments import is_json
from orbitquant.runtime.text.replies.reply import Delta
from orbitquant.runtime.text.replies.reply_parser import ReplyParser
from tests.text.chats import HI, MANNERS, calls, script, tool
from tests.text.test_markup import CALLS
from tests.text.test_spellings import ARGUMENTS, function, printed_call
from tests.text.test_tools import OSLO, TOOLS, WRITTEN

STRING = {"type": "string"}
FILE = 'def show(a):\n\tprint("<b>é😀</b>\\n", {a: [1]})  # </parameter> <|"\n' * 450  # 30 KB
each_manner = pytest.mark.parametrize("manner", MANNERS)


def parser_for(stage, tools, messages=HI, **options):
    return ReplyParser(stage.chat_format.render(messages, Settings(tools=tools, think=False, **options))[1])


def parse(parser, tokens, *, was_cut=False):
    """The parts for each token's text, and then those for the end."""
    return [*map(parser.push, tokens), parser.finish(was_cut=was_cut)]


def streamed_arguments(all_parts):
    """Each call's pieces, joined. It checks that they are JSON exactly when the call is finished."""
    joined = [""]
    for parts in all_parts:
        finished = list(parts.calls)
        for piece in parts.pieces:
            assert piece.arguments
            joined[-1] += piece.arguments
            assert is_json(joined[-1]) == bool(finished)
            if finished:
                assert finished.pop(0) == (piece.name, joined[-1])
                joined.append("")
        assert not finished
    return [arguments for arguments in joined if arguments]


def run(model, messages=HI, **options):
    """The deltas of a reply, and its result."""
    reply = model.begin_reply(messages, Settings(tools=TOOLS, **options))
    events = []
    generation = reply.generation(events.append)
    with model.scheduler.submitted(generation):
        model.scheduler.run_until(lambda: generation.ended)
    return events[:-1], reply.result


@pytest.mark.parametrize("manner", ["no tools", "xml", "gemma", "mistral"])
@settings(max_examples=12)
@given(ARGUMENTS, st.randoms(use_true_random=True))
def test_the_pieces_join_to_the_same_call_however_the_text_is_split(stage, manner, example, random):
    schema, arguments = example
    tools = [function(schema)]
    written = printed_call(stage(manner), arguments)
    [whole] = streamed_arguments(parse(parser_for(stage(manner), tools), [written]))
    assert json.loads(whole) == arguments

    cuts = sorted(random.choices(range(len(written)), k=len(written) // 4))
    tokens = [written[start:end] for start, end in pairwise([0, *cuts, len(written)])]
    for split in (tokens, list(written)):
        all_parts = parse(parser_for(stage(manner), tools), split)
        assert streamed_arguments(all_parts) == [whole]
        assert not any(parts.text for parts in all_parts)


@each_manner
def test_wherever_a_reply_is_cut_what_was_streamed_is_neither_text_nor_half_a_call(stage, manner):
    written = (WRITTEN[manner][1] or WRITTEN[manner][0]).rpartition("</think>\n\n")[2]
    layout = stage(manner).chat_format.render(HI, Settings(tools=TOOLS, think=False))[1]
    whole = streamed_arguments(parse(ReplyParser(layout), [written]))
    assert json.loads(whole[0]) == OSLO[1]
    for length in range(len(written)):
        all_parts = parse(ReplyParser(layout), [written[:length]], was_cut=True)
        streamed = streamed_arguments(all_parts)
        assert all(arguments.startswith(start) for arguments, start in zip(whole, streamed, strict=False))
        text = "".join(parts.text for parts in all_parts)
        assert "city" not in text
        assert not (text and streamed and not is_json(streamed[-1]))


@pytest.mark.parametrize(
    "manner, schema, value",
    [
        ("hermes", STRING, FILE),
        ("gemma", STRING, FILE),
        ("xml", STRING, FILE),
        ("xml", {"type": ["string", "null", "number"]}, "None" + FILE[:500]),
        ("xml", {"type": "array"}, [{"new": FILE[:500]}]),
    ],
    ids=["json", "gemma", "tag", "tag of several types", "tag with a list"],
)
def test_the_stream_is_never_silent_during_a_long_argument(stage, manner, schema, value):
    written = printed_call(stage(manner), {"content": value})
    tokens = [written[start : start + 40] for start in range(0, len(written), 40)]
    all_parts = parse(parser_for(stage(manner), [tool("f", {"content": schema})]), tokens)
    assert all(parts.pieces for parts in all_parts[1:-3])
    streamed = "".join(piece.arguments for parts in all_parts for piece in parts.pieces)
    assert json.loads(streamed) == {"content": value}


def test_a_call_within_the_thinking_is_sent_only_once_it_counts(stage):
    *thinking, ending = parse(parser_for(stage("hermes"), TOOLS), ["<think>", *CALLS["hermes"]])
    assert [json.loads(arguments) for arguments in streamed_arguments([ending])] == [OSLO[1]]
    assert not any(parts.pieces for parts in thinking)


def test_the_pieces_of_a_call_that_the_final_message_has_begun_are_whole(stage):
    head, middle, rest = CALLS["hermes"].partition("slo")
    begun = [*HI, {"role": "assistant", "content": head + middle}]
    [arguments] = streamed_arguments(
        parse(parser_for(stage("hermes"), TOOLS, begun, continue_final_message=True), rest)
    )
    assert json.loads(arguments) == OSLO[1]


def test_a_malformed_call_is_text_until_a_piece_may_have_been_sent_and_then_an_error(stage):
    unknown = CALLS["hermes"].replace("weather", "whether")
    all_parts = parse(parser_for(stage("hermes"), TOOLS), unknown)
    assert "".join(parts.text for parts in all_parts) == unknown
    assert not streamed_arguments(all_parts)

    malformed = CALLS["hermes"].replace("2", "two")
    for tokens in ([malformed], malformed):
        with pytest.raises(GrammarError, match="not JSON"):
            parse(parser_for(stage("hermes"), TOOLS), tokens)


def test_words_that_might_begin_a_stop_string_come_before_the_call(chat_model, monkeypatch):
    model = chat_model("hermes")
    script(monkeypatch, model, "Look:" + WRITTEN["hermes"][1])
    deltas, result = run(model, stop=":)")
    first_piece = next(number for number, delta in enumerate(deltas) if delta.call_pieces)
    assert Delta.joined(deltas[:first_piece]).text == result.text == "Look:"
    assert Delta.joined(deltas).tool_calls == result.tool_calls
    named = {(piece.index, piece.id, piece.name) for piece in Delta.joined(deltas).call_pieces}
    assert named == {(index, call["id"], call["function"]["name"]) for index, call in enumerate(result.tool_calls)}


def test_a_call_that_a_stop_token_interrupts_ends_the_reply_as_cut_off(chat_model, monkeypatch):
    model = chat_model("gemma")
    script(monkeypatch, model, CALLS["gemma"])
    result = model.generate(HI, tools=TOOLS, stop='<|"|>')
    assert (result.text, result.tool_calls, result.finish_reason) == ("", [], "length")


def test_an_id_follows_from_the_seed_but_never_repeats_in_a_chat_that_keeps_only_its_last_round(
    chat_model, monkeypatch
):
    model = chat_model("mistral")
    script(monkeypatch, model, "[TOOL_CALLS]clock[ARGS]{}")

    def answer(call):
        turns = [{"role": "assistant", "content": "", "tool_calls": [call]}]
        turns.append({"role": "tool", "tool_call_id": call["id"], "content": "Noon"})
        result = model.generate(HI + turns, tools=TOOLS, seed=1)
        assert calls(result) == [("clock", {})]
        return result.tool_calls[0]

    given_call = {"id": "first", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    second = answer(given_call)
    assert answer(given_call) == second
    assert answer(second)["id"] != second["id"]


def test_a_result_names_its_stop_string_and_counts_its_thinking(chat_model, monkeypatch):
    model = chat_model("mistral")
    script(monkeypatch, model, "[THINK]a;b[/THINK]Yes; no.")
    result = model.generate(HI, stop=[".", ";"])
    assert (result.text, result.stop_string, result.reasoning_tokens) == ("Yes", ";", 5)
    assert model.generate(HI).stop_string is None
