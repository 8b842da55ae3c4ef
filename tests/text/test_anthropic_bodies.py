"""The prompts and settings that bodies of Anthropic's Messages API turn into."""

import json

import pytest

from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.bodies.anthropic_body import read_messages_body
from orbitquant.runtime.text.bodies.fields import FieldError, IgnoredFields
from orbitquant.runtime.text.bodies.openai_body import read_chat_body
from tests.text.chats import CLOCK, HI, MANNERS, WEATHER, Stage

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
LINKED_IMAGE = {"type": "image", "source": {"type": "file", "file_id": "file_1"}}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def anthropic_tool(tool, **keys):
    return {"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"], **keys}


def text(words, **keys):
    return {"type": "text", "text": words, **keys}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def call(call_id, name, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def result(call_id, content, **keys):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **keys}


def read(**fields):
    return read_messages_body({"messages": HI} | fields, Settings(), IgnoredFields())


def turns(**fields):
    [messages] = read(**fields).prompts
    return [(message["role"], message["content"]) for message in messages]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory.mktemp("stage"), *MANNERS["hermes"])


def prompt(stage, body):
    [messages] = body.prompts
    chat, _ = stage.chat_format.render(messages, body.settings)
    return chat.text


@pytest.mark.parametrize("spell", [str, lambda words: [text(words, cache_control={"type": "ephemeral"})]])
def test_strings_and_blocks_give_the_chat_routes_prompt(stage, spell):
    def chat_body(spell):
        function = {"name": "weather", "arguments": '{"city":"Oslo"}'}
        messages = [
            {"role": "system", "content": spell("Be brief.")},
            {"role": "user", "content": spell("Weather?")},
            {"role": "system", "content": spell("It is May.")},
            {"role": "assistant", "content": spell("Wait."), "tool_calls": [{"id": "a", "function": function}]},
            {"role": "tool", "content": spell("Snow"), "tool_call_id": "a"},
        ]
        fields = {"messages": messages, "tools": [WEATHER], "reasoning_effort": "none"}
        return read_chat_body(fields, Settings(), IgnoredFields())

    messages = [
        {"role": "user", "content": spell("Weather?")},
        {"role": "system", "content": spell("It is May.")},
        assistant(text("Wait."), call("a", "weather", city="Oslo")),
        user(result("a", spell("Snow"))),
    ]
    body = read(system=spell("Be brief."), messages=messages, tools=[anthropic_tool(WEATHER)])
    assert prompt(stage, body) == prompt(stage, chat_body(str))
    assert prompt(stage, body) == prompt(stage, chat_body(spell))


def test_the_billing_line_is_dropped_from_the_system_prompt_alone():
    line = "x-anthropic-billing-header: cc_version=2.1.0.abc;"
    for system in ([text(line), text("Be"), text("brief.")], f"{line}\nBe\nbrief."):
        assert turns(system=system, messages=[user(text(line))]) == [("system", "Be\nbrief."), ("user", line)]
    assert turns(system=[text(line)]) == [("user", "Hi")]


def test_a_passing_system_message_is_shown_until_the_user_speaks_again():
    messages = [*HI, {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    assert ("system", "Hurry.") in turns(messages=messages)
    assert ("system", "Hurry.") not in turns(messages=[*messages, assistant(text("Yes?")), *HI])


def test_results_follow_the_order_of_their_calls_and_say_what_failed_or_cannot_be_read():
    messages = [
        *HI,
        assistant(call("a", "clock")),
        assistant(call("b", "clock"), call("c", "clock")),
        user(result("b", "No clock.", is_error=True), {"type": "tool_result", "tool_use_id": "c"}),
        user(result("a", [text("Noon"), LINKED_IMAGE]), text("Thanks.")),
    ]
    assert turns(messages=messages)[1:] == [
        ("assistant", ""),
        ("tool", "Noon\n[The tool's image is left out here, because only its address was given.]"),
        ("tool", "Error: No clock."),
        ("tool", ""),
        ("user", "Thanks."),
    ]


@pytest.mark.parametrize(
    "sent, kept",
    [
        ({"everywhere": False, "path": "a"}, ["path"]),
        ({"everywhere": True, "path": "a"}, ["everywhere", "path"]),
        ({"path": "a", "everywhere": False}, ["path", "everywhere"]),
        ({"everywhere": False}, ["everywhere"]),
    ],
)
def test_only_a_default_that_the_client_put_in_front_of_a_call_is_dropped(sent, kept):
    properties = {"path": {"type": "string"}, "everywhere": {"type": "boolean", "default": False}}
    edit = {"name": "edit", "input_schema": {"type": "object", "properties": properties}}
    [messages] = read(messages=[*HI, assistant(call("a", "edit", **sent))], tools=[edit]).prompts
    [edit_call] = messages[1]["tool_calls"]
    assert list(edit_call["function"]["arguments"]) == kept


def test_thinking_is_kept_apart_and_the_work_of_anthropics_servers_is_left_out():
    reply = assistant(
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "redacted_thinking", "data": "AAAA"},
        text("It is "),
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": []},
        text("May."),
    )
    body = read(messages=[*HI, reply, *HI], tools=[WEB_SEARCH, anthropic_tool(CLOCK)])
    assert body.prompts[0][1] == {"role": "assistant", "content": "It is May.", "reasoning_content": "Hm."}
    assert body.settings.tools == [CLOCK]


def test_plain_documents_and_search_results_are_read_as_text():
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "One."}}
    found = {"type": "search_result", "title": "Page", "source": "wiki/2", "content": [text("Two.")]}
    assert turns(messages=[user(document, found)]) == [("user", "Notes\nOne.\nPage\nwiki/2\nTwo.")]


def test_loading_a_deferred_tool_only_appends_to_the_prompt_and_makes_it_callable(stage):
    tools = [anthropic_tool(WEATHER, defer_loading=True), anthropic_tool(CLOCK)]
    thinking = {"type": "adaptive"}
    before = read(tools=tools, thinking=thinking)
    found = result("a", [{"type": "tool_reference", "tool_name": "weather"}])
    after = read(messages=[*HI, assistant(call("a", "clock")), user(found)], tools=tools, thinking=thinking)

    assert "weather" not in prompt(stage, before)
    assert prompt(stage, after).startswith(prompt(stage, before))
    assert json.dumps(WEATHER["function"]) in prompt(stage, after)
    written = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert stage.reply(written, tools=before.settings.tools) is None
    assert stage.reply(written, tools=after.settings.tools).calls == [("weather", {"city": "Oslo"})]


@pytest.mark.parametrize(
    "others, keys",
    [
        ([], {}),
        ([anthropic_tool(CLOCK), {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}], {}),
        ([anthropic_tool(CLOCK)], {"tool_choice": {"type": "tool", "name": "weather"}}),
    ],
    ids=["alone", "only the server would search", "chosen"],
)
def test_a_deferred_tool_that_nothing_would_load_is_listed(others, keys):
    assert WEATHER in read(tools=[anthropic_tool(WEATHER, defer_loading=True), *others], **keys).settings.tools


@pytest.mark.parametrize(
    "choice, expected",
    [
        ({"type": "auto"}, "auto"),
        ({"type": "none"}, "none"),
        ({"type": "any", "disable_parallel_tool_use": True}, "required"),
        ({"type": "tool", "name": "clock"}, {"type": "function", "function": {"name": "clock"}}),
    ],
)
def test_tool_choices(choice, expected):
    settings = read(tools=[anthropic_tool(CLOCK)], tool_choice=choice).settings
    assert settings.tool_choice == expected
    assert settings.parallel_tool_calls == ("disable_parallel_tool_use" not in choice)


@pytest.mark.parametrize(
    "keys, thinks, effort",
    [
        ({}, False, "none"),
        ({"output_config": {"effort": "high"}}, False, "none"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True, "low"),
        ({"thinking": {"type": "adaptive"}}, True, "medium"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, True, "low"),
    ],
)
def test_a_model_thinks_only_when_it_is_asked_to(keys, thinks, effort):
    settings = read(**keys).settings
    assert settings.think is thinks
    assert settings.template_kwargs == {"reasoning_effort": effort}


@pytest.mark.parametrize("keys, thinks", [({}, True), ({"thinking": {"type": "disabled"}}, False)])
def test_the_servers_wish_to_think_holds_unless_the_body_has_its_own(keys, thinks):
    body = read_messages_body({"messages": HI} | keys, Settings(think=True), IgnoredFields())
    assert body.settings.think is thinks


def test_a_tool_that_is_left_out_is_named_for_the_log():
    ignored = IgnoredFields()
    body = read_messages_body({"messages": HI, "tools": [WEB_SEARCH]}, Settings(), ignored)
    assert body.settings.tools is None
    assert ignored.names == ["tools[].web_search_20250305"]


def test_an_empty_final_message_is_no_prefill():
    body = read(messages=[*HI, assistant()])
    assert body.prompts == [HI]
    assert not body.settings.continue_final_message


def test_unknown_fields_are_named_and_hints_are_not():
    ignored = IgnoredFields()
    fields = {"messages": HI, "context_management": {"edits": []}, "novelty": 1, "output_config": {"mood": "calm"}}
    read_messages_body(fields, Settings(), ignored)
    assert ignored.names == ["novelty", "output_config.mood"]


@pytest.mark.parametrize(
    "field, value, words",
    [
        ("messages", [*HI, user(text("See:"), LINKED_IMAGE)], "block 2 of message 2 is an image without its data"),
        ("messages", [*HI, assistant(IMAGE)], "block 1 of message 2 has the type 'image'"),
        ("messages", [user({"type": "document", "source": {"type": "base64"}})], "block 1 of message 1"),
        ("messages", [{"role": "tool", "content": "Hi"}], "the role of message 1"),
        ("messages", [{"role": "user"}], "the content of message 1"),
        ("messages", [user("Hi")], "must be an object with a type"),
        ("messages", [user({"type": "text"})], "the text of block 1"),
        ("messages", [user({"type": "tool_result"})], "the tool_use_id of block 1"),
        ("messages", [assistant(call("a", "clock") | {"input": "{}"})], "the input of block 1"),
        ("messages", [assistant()], "nothing to answer"),
        ("system", 1, "must be a string or a list"),
        ("tools", [{"name": "clock"}], "must have an input_schema"),
        ("tools", [anthropic_tool(CLOCK), anthropic_tool(CLOCK)], "two tools"),
        ("tools", [CLOCK], "Leave the type out"),
        ("tools", [{"type": "bash_20250124", "name": "bash"}], "Leave the type out"),
        ("tool_choice", "auto", "must be an object"),
        ("tool_choice", {"type": "any"}, "there are no tools"),
        ("tool_choice", {"type": "tool", "name": "web_search"}, "only Anthropic's servers run"),
        ("thinking", True, "the type of thinking"),
        ("previous_response_id", "resp_1", "keeps no conversations"),
        ("output_config", {"effort": "some"}, "the effort"),
        ("output_config", {"format": {"type": "json_object"}}, "json_schema"),
        ("stop_sequences", [1], "must be a string"),
        ("max_tokens", -1, "from 0"),
        ("temperature", "hot", "must be a number"),
        ("mcp_servers", [{"type": "url"}], "Call their tools from the client"),
    ],
)
def test_a_bad_field_is_refused_by_name(field, value, words):
    with pytest.raises(FieldError, match=words) as caught:
        read(**{"tools": [WEB_SEARCH], field: value})
    assert caught.value.field == field
