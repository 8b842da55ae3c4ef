import json

import pytest

from orbitquant import InputError
from tests.text.chats import HI, script
from tests.text.test_tools import rendered

THOUGHTS = {
    "hermes": "<think>\nOne {\n\ntwo.\n</think>\n\n",
    "xml": "One {\n\ntwo.\n</think>\n\n",  # Its template opens the thinking.
    "gemma": "<|channel>thought\nOne {\n\ntwo.<channel|>",
}


@pytest.mark.parametrize("manner", THOUGHTS)
@pytest.mark.parametrize(
    "settings", [dict(think=True), dict(template_kwargs={}), dict(json_schema={"type": "integer"})]
)
def test_thinking_is_apart_from_the_answer_and_free_of_its_schema(chat_model, monkeypatch, manner, settings):
    script(monkeypatch, model := chat_model(manner), THOUGHTS[manner] + "42")
    stream = model.stream(HI, **settings)
    assert ("".join(stream), stream.result.text, stream.result.reasoning) == ("42", "42", "One {\n\ntwo.")


def test_without_the_options_the_text_is_as_it_was_written(chat_model, monkeypatch):
    script(monkeypatch, model := chat_model("xml"), THOUGHTS["xml"] + "42")
    result = model.generate(HI)
    assert (result.text, result.reasoning) == (THOUGHTS["xml"] + "42", None)


@pytest.mark.parametrize("manner", ["hermes", "xml"])
def test_no_thinking_closes_it_in_the_prompt(chat_model, manner):
    assert rendered(chat_model(manner), HI, think=False).endswith("<think>\n\n</think>\n\n")
    assert "</think>" not in rendered(chat_model(manner), HI, think=True)


def test_thinking_that_is_cut_off_is_not_the_answer(chat_model, monkeypatch):
    script(monkeypatch, model := chat_model("xml"), THOUGHTS["xml"])
    result = model.generate(HI, think=True, max_new_tokens=3)
    assert (result.text, result.reasoning, result.finish_reason) == ("", "One", "length")


def test_a_stop_string_ends_only_the_answer(chat_model, monkeypatch):
    script(monkeypatch, model := chat_model("hermes"), THOUGHTS["hermes"] + "a\n\nb")
    assert model.generate(HI, think=True, stop="\n\n").text == "a"


def test_a_final_message_is_continued(chat_model):
    begun = [*HI, {"role": "assistant", "content": "Well,"}]
    assert rendered(chat_model("hermes"), begun, continue_final_message=True).endswith("[assistant]Well,")


@pytest.mark.parametrize(
    "settings, cause",
    [
        (dict(think=True), "knows of none"),
        (dict(template_kwargs={"chat_template": "{{ 1 }}"}), "not the template's"),
        (dict(continue_final_message=True), "assistant's message"),
    ],
)
def test_mistakes_are_refused(chat_model, settings, cause):
    with pytest.raises(InputError, match=cause):
        chat_model("no tools").generate(HI, **settings)


def test_the_command_prints_thinking_on_standard_error(chat_model, cli, monkeypatch):
    script(monkeypatch, model := chat_model("hermes"), THOUGHTS["hermes"] + "42")
    monkeypatch.setattr("orbitquant.runtime.load.load_text_model", lambda *_: model)
    status, out, err = cli("generate", "--prompt", "Hi", "--think")
    assert (status, out) == (0, "42\n") and err.startswith("One {\n\ntwo.\n\n")
    assert json.loads(cli("generate", "--prompt", "Hi", "--think", "--json")[1])["reasoning"] == "One {\n\ntwo."
