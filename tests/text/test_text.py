import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import orbitquant
from orbitquant import InputError
from orbitquant.runtime.text.tokens.streaming import Detokenizer, StopFilter
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer
from tests.tiny_models import BOS, edited_copy

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(tokenizer=True)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return tokenizer_in(folder)


def tokenizer_in(folder):
    return Tokenizer({path.name: path for path in folder.iterdir()})


def pieces(detokenizer, ids):
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.mark.parametrize("recipe", ["none", "w4a8"])
def test_a_prompt_has_one_bos_and_the_ids_of_transformers(folder, recipe):
    reference, model = AutoTokenizer.from_pretrained(folder), orbitquant.load(folder, recipe=recipe)
    chat, raw = (model.prompter.encode(prompt, 100).ids for prompt in (MESSAGES, "Hi"))
    assert chat == reference.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert raw == reference("Hi")["input_ids"] and chat.count(BOS) == raw.count(BOS) == 1
    assert {"chat_template.jinja", "generation_config.json"} <= model.placed.folder.companions().keys()


@given(st.text(st.sampled_from("🦩歌 é\na")))
def test_pieces_join_to_the_text(tokenizer, text):
    assert "".join(pieces(Detokenizer(tokenizer), tokenizer.encode(text))) == text


@given(st.lists(st.integers(0, 258)))
def test_pieces_of_any_ids_join_to_the_one_shot_decoding(tokenizer, ids):
    assert "".join(pieces(Detokenizer(tokenizer), ids)) == tokenizer.decode(ids)


def test_spaces_marked_in_tokens_survive(tmp_path):
    inner = RawTokenizer(models.WordLevel({"▁red": 0, "▁green": 1, "▁blue": 2, "?": 3}, "?"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(tmp_path)
    assert "".join(pieces(Detokenizer(tokenizer_in(tmp_path)), [0, 1, 2])) == "red green blue"
    assert "".join(pieces(Detokenizer(tokenizer_in(tmp_path), context=[0]), [1, 2])) == " green blue"


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_no_part_of_a_stop_string_is_shown(parts, stop):
    stops, shown = StopFilter([stop]), ""
    for part in parts:
        shown += "" if stops.stopped else stops.push(part)
    assert shown + stops.held == "".join(parts).partition(stop)[0]


def test_a_stream_joins_to_the_generated_text(folder):
    model, settings = orbitquant.load(folder), dict(seed=0, temperature=2, ignore_eos=True, max_new_tokens=80)
    result = model.generate(MESSAGES, **settings)
    assert (
        "".join(model.stream(MESSAGES, **settings)) == result.text == model.prompter.tokenizer.decode(result.token_ids)
    )
    stopped = model.generate(MESSAGES, stop=[stop := result.text[20:23]], **settings)
    assert (stopped.text, stopped.finish_reason) == (result.text.partition(stop)[0], "stop")


def test_sampling_defaults_come_from_the_generation_config(folder, tmp_path):
    copy = edited_copy(folder, tmp_path / "model")
    (copy / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    model = orbitquant.load(copy, recipe="none")
    by_default = model.generate("a", max_new_tokens=30).text
    assert by_default == model.generate("a", temperature=0, max_new_tokens=30).text
    assert by_default != model.generate("a", top_k=0, seed=0, max_new_tokens=30).text


@pytest.mark.parametrize(
    "prompt, cause",
    [
        ([], "empty"),
        ([320], "token ids run"),
        ([1.5], "token ids run"),
        ("\udcff", "UTF-8"),
        ("a" * 1_000_000, "characters"),
        ([{"role": "user"}], "content of message 1"),
        ([{"role": "user", "content": [{"type": "image"}]}], "vision"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "neither text nor an image"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_prompts_are_refused(folder, prompt, cause):
    with pytest.raises(InputError, match=cause):
        orbitquant.load(folder).generate(prompt)
