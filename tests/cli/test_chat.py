import io
import json
from itertools import pairwise

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

import orbitquant
from orbitquant.runtime.cli.conversation import Conversation
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.model import Stream, TextModel
from tests.tiny_models import edited_copy

SETTINGS = dict(seed=1, max_new_tokens=12, ignore_eos=True)
FLAGS = "--calibration", "none", "--seed", 1, "--max-new-tokens", 12, "--ignore-eos"


@pytest.fixture
def chat(cli, tiny, monkeypatch):
    def call(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), encoding="ascii"))
        return cli("chat", "--model", tiny(tokenizer=True), *FLAGS, *flags)

    return call


@pytest.fixture(scope="module")
def answer(tiny):
    """What `generate` replies to turns that alternate between the user and the model."""
    model = orbitquant.load(tiny(tokenizer=True), calibration="none")

    def call(*turns, system=None, **settings):
        messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
        opening = [{"role": "system", "content": system}] if system else []
        return model.generate(opening + messages, **SETTINGS | settings).text

    return call


@pytest.mark.parametrize("typed", [b"Hi\n\xe6\xad\x8c\n", b"\xef\xbb\xbfHi\r\n\r\n \r\n\xe6\xad\x8c"])
def test_each_turn_sees_the_earlier_ones(chat, answer, typed):
    first = answer("Hi", system="Be brief.")
    second = answer("Hi", first, "歌", system="Be brief.")
    assert chat(typed, "--system", "Be brief.") == (0, f"{first}\n{second}\n", "[cut off at --max-new-tokens]\n" * 2)


@pytest.mark.parametrize("flags, reuses", [(["--fast"], True), (["--memory"], True), (["--no-prompt-cache"], False)])
def test_a_later_turn_prefills_only_what_is_new(chat, monkeypatch, flags, reuses):
    spans = []
    prefill = Decoder.prefill

    def spy(decoder, sequence, end):
        spans.append((sequence.length, end))
        return prefill(decoder, sequence, end)

    monkeypatch.setattr(Decoder, "prefill", spy)
    chat(b"A long first question. " * 15 + b"\nMore\n", *flags)
    (_, first_length), (kept, _) = spans[-2:]
    assert first_length > 300 and (kept >= first_length if reuses else kept == 0)


def test_ctrl_c_ends_the_reply_and_not_the_conversation(chat, answer, monkeypatch):
    shown = []
    read = Stream.__next__

    def read_or_interrupt(stream):
        if len(shown) == 1:
            shown.append(None)
            raise KeyboardInterrupt
        shown.append(read(stream))
        return shown[-1]

    with monkeypatch.context() as patch:
        patch.setattr(Stream, "__next__", read_or_interrupt)
        status, out, err = chat(b"Hi\nGo on\n")
    assert (status, out) == (0, f"{shown[0]}\n{answer('Hi', shown[0], 'Go on')}\n") and shown[0] != answer("Hi")
    assert err.startswith("[interrupted]\n")


def test_clear_forgets_and_exit_leaves(chat, answer):
    assert chat(b"One\n/clear\nTwo\n/exit\nThree\n")[:2] == (0, f"{answer('One')}\n{answer('Two')}\n")


@pytest.mark.parametrize("turn, cause", [(b"a" * 200, "max_length"), (b"caf\xe9", "UTF-8")])
def test_a_refused_turn_is_left_out(chat, answer, turn, cause):
    status, out, err = chat(turn + b"\nHi\n", "--max-length", 128)
    assert (status, out) == (0, answer("Hi") + "\n") and cause in err.splitlines()[0]


def test_commands_are_not_sent_but_a_path_is(chat, answer):
    status, out, err = chat(b"/help\n/quit\n/etc/hosts\n")
    assert (status, out) == (0, answer("/etc/hosts") + "\n") and "Alt-Enter" in err and "/quit is not a command" in err


@pytest.mark.parametrize(
    "keys, turn",
    [
        ("\x1b[200~one\r\n/clear\rtwo\x1b[201~\r", "one\n/clear\ntwo"),
        ("one\x1b\rtwo\r", "one\ntwo"),
        ("half a line\x03Hi\r", "Hi"),
    ],
    ids=["paste", "alt-enter", "ctrl-c"],
)
def test_keys_at_a_terminal(cli, tiny, answer, monkeypatch, keys, turn):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    with create_pipe_input() as keyboard, create_app_session(input=keyboard):
        keyboard.send_text(keys + "\x04")
        status, out, err = cli("chat", "--model", tiny(tokenizer=True), *FLAGS)
    assert status == 0 and answer(turn) + "\n" in out and err.count("[cut off") == 1


def test_a_full_context_drops_the_oldest_turns_and_several_at_once(chat, monkeypatch):
    prompts = []
    start = TextModel.start
    monkeypatch.setattr(TextModel, "start", lambda *call: prompts.append(call[1]) or start(*call))
    questions = [f"Q{number}" for number in range(30)]
    status, _, err = chat("\n".join(questions).encode(), "--system", "Be brief.", "--max-length", 400)
    assert status == 0 and err.count("[cut off at --max-new-tokens]") == 30
    for count, (system, *turns) in enumerate(prompts, 1):
        asked = [message["content"] for message in turns[::2]]
        assert system["content"] == "Be brief." and asked == questions[count - len(asked) : count]
    drops = [later[: len(earlier)] != earlier for earlier, later in pairwise(prompts)]
    assert sum(drops) == err.count("dropped]") > 1 and (True, True) not in pairwise(drops)


def test_a_turn_that_can_never_fit_drops_nothing(chat, answer):
    first = answer("Hi")
    _, out, err = chat(b"Hi\n" + b"a" * 300 + b"\nMore\n", "--max-length", 200)
    assert out == f"{first}\n{answer('Hi', first, 'More')}\n" and "dropped" not in err


def test_the_model_may_be_named_without_a_flag_or_with_the_short_one(cli, refusal, tiny, answer, monkeypatch):
    folder = tiny(tokenizer=True)
    for naming in ([folder], ["-m", folder]):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        assert cli("chat", *naming, *FLAGS)[:2] == (0, answer("Hi") + "\n")
    assert "two models are named" in refusal("chat", folder, "-m", folder)


def test_a_new_system_message_keeps_the_turns(chat, answer):
    first = answer("Hi")
    _, out, err = chat(b"Hi\n/system Be brief.\nMore\n/system\n")
    assert out == f"{first}\n{answer('Hi', first, 'More', system='Be brief.')}\n"
    assert err.endswith("Be brief.\n")


def test_retry_replaces_the_last_reply_with_another(chat, answer):
    replies = [answer("Hi", seed=seed) for seed in (1, 2, 3)]
    _, out, err = chat(b"/retry\nHi\n/retry\n/retry\nMore\n")
    assert len(set(replies)) == 3
    assert out == "\n".join([*replies, answer("Hi", replies[-1], "More"), ""])
    assert err.startswith("error: there is no reply to retry")


def test_a_saved_conversation_goes_on_as_if_it_had_never_stopped(chat, answer, tmp_path):
    file = tmp_path / "my chat.json"
    first = answer("歌", system="Be brief.")
    expected = answer("歌", first, "More", system="Be brief.") + "\n"
    chat(f"歌\n/save {file}\n".encode(), "--system", "Be brief.")
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert chat(f"/load '{file}'\nMore\n/save {file}\n".encode())[1] == expected
    assert len(json.loads(file.read_text())["messages"]) == 5


def test_turns_that_left_the_context_are_still_saved(chat, tmp_path):
    questions = [f"Q{number}" for number in range(8)]
    _, _, err = chat("\n".join([*questions, f"/save {tmp_path}/all.json"]).encode(), "--max-length", 200)
    messages = json.loads((tmp_path / "all.json").read_text())["messages"]
    assert "dropped]" in err
    assert [message["content"] for message in messages[::2]] == questions


def test_save_never_overwrites_another_file_or_another_conversation(chat, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    saves = [f"/save {tmp_path / name}" for name in ("notes.txt", "absent/chat.json", "chat.json")]
    _, _, err = chat("\n".join(["Hi", *saves, "/clear", saves[-1]]).encode())
    assert err.count("is not from this conversation") == 2
    assert "cannot be written" in err
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert len(json.loads((tmp_path / "chat.json").read_text())["messages"]) == 2


def test_save_keeps_what_another_program_has_written_to_the_conversations_file(tiny, tmp_path):
    file = tmp_path / "chat.json"
    conversation = Conversation(orbitquant.load(tiny(tokenizer=True), calibration="none"), Settings(), None)
    conversation.save(file)
    file.write_text("mine")
    with pytest.raises(orbitquant.InputError, match="has changed"):
        conversation.save(file)
    assert file.read_text() == "mine"


def test_a_file_that_cannot_be_loaded_leaves_the_conversation_as_it_was(chat, answer, tmp_path):
    user = {"role": "user", "content": "Hi"}
    causes = {
        "{": "JSON",
        "{}": 'no list of "messages"',
        json.dumps({"system": "Be brief.", "messages": []}): "has 'system'",
        json.dumps({"messages": [user, user]}): "has the role 'user', but it is the turn of 'assistant'",
        json.dumps({"messages": [user]}): "has no reply",
        json.dumps({"messages": [user | {"content": 1}]}): "the content of message 1",
    }
    loads = ""
    for number, content in enumerate(causes):
        (tmp_path / str(number)).write_text(content)
        loads += f"/load {tmp_path}/{number}\n"
    first = answer("Hi")
    _, out, err = chat(f"Hi\n{loads}More\n".encode())
    assert out == f"{first}\n{answer('Hi', first, 'More')}\n"
    errors = [line for line in err.splitlines() if line.startswith("error: ")]
    assert all(cause in error for cause, error in zip(causes.values(), errors, strict=True))


def test_what_cannot_chat_is_refused(refusal, tiny, tmp_path):
    folder = edited_copy(tiny(tokenizer=True), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    assert "no chat template" in refusal("chat", "--model", folder, "--recipe", "none")
