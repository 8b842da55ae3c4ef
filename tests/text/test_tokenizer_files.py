"""A folder's tokenizer and chat templates are the model's own, wherever and however they were saved."""

import base64
import json

import pytest
from tokenizers import Regex, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as RawTokenizer
from transformers import AutoTokenizer

import orbitquant
from benchmarks.folders import BOS, byte_tokenizer
from orbitquant import InputError
from orbitquant.runtime.quantize.samples import Budget, split_text
from orbitquant.runtime.store.companions import find_companions
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer
from orbitquant.runtime.verify.receipt import text_windows
from tests.tiny_models import edited_copy

HI = [{"role": "user", "content": "Hi"}]
PLAIN = "Q: {{ messages[0].content }}"
WITH_TOOLS = "Tools: {{ messages[0].content }}"
TOOL_USE_FILE = {"additional_chat_templates/tool_use.jinja": WITH_TOOLS}
NAMED = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": WITH_TOOLS}]


def write(folder, files):
    """Writes text files, and adds keys to JSON files."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, dict):
            content = json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content)
        path.write_text(content, encoding="utf-8")


def without_template(folder):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


def tokenizer_in(folder):
    return Tokenizer(find_companions(folder))


@pytest.mark.parametrize(
    "files, plain, with_tools",
    [
        ({"chat_template.json": {"chat_template": PLAIN}}, "Q: Hi", "Q: Hi"),
        ({"chat_template.json": {"chat_template": NAMED}}, "Q: Hi", "Tools: Hi"),
        ({"chat_template.json": {"chat_template": "Old"}, "chat_template.jinja": PLAIN}, "Q: Hi", "Q: Hi"),
        ({"chat_template.jinja": f"\ufeff{PLAIN}\r\n"}, "Q: Hi", "Q: Hi"),
        ({"chat_template.jinja": PLAIN} | TOOL_USE_FILE, "Q: Hi", "Tools: Hi"),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, "Q: Hi", "Tools: Hi"),
        ({"tokenizer_config.json": {"chat_template": PLAIN}} | TOOL_USE_FILE, "Q: Hi", "Tools: Hi"),
        (TOOL_USE_FILE, "Tools: Hi", "Tools: Hi"),
    ],
)
def test_a_template_is_found_wherever_it_was_saved(tmp_path, files, plain, with_tools):
    write(without_template(tmp_path), files)
    tokenizer = tokenizer_in(tmp_path)
    assert tokenizer.render(HI) == plain
    assert tokenizer.render(HI, tools=[{}]) == with_tools


def test_a_processors_config_can_hold_the_template(tmp_path):
    write(without_template(tmp_path), {"processor_config.json": {"chat_template": PLAIN}})
    assert Tokenizer({path.name: path for path in tmp_path.iterdir()}).render(HI) == "Q: Hi"


@pytest.mark.parametrize("content", ['{"chat_template": 5}', '{"chat_template": "Q'])
def test_a_damaged_template_file_is_refused(tmp_path, content):
    write(without_template(tmp_path), {"chat_template.json": content})
    with pytest.raises(InputError, match=r"chat_template\.json"):
        tokenizer_in(tmp_path)


def test_a_quantized_model_has_its_sources_templates(tiny, tmp_path):
    folder = without_template(edited_copy(tiny(), tmp_path / "model"))
    write(folder, {"chat_template.json": {"chat_template": PLAIN}} | TOOL_USE_FILE)
    tokenizer = orbitquant.load(folder, calibration="none").prompter.tokenizer
    assert tokenizer.render(HI) == "Q: Hi"
    assert tokenizer.render(HI, tools=[{}]) == "Tools: Hi"


def test_every_text_of_gemma_has_one_bos(tiny, tmp_path):
    folder = edited_copy(tiny("gemma4_text", tokenizer=True), tmp_path / "model")
    write(folder, {"tokenizer.json": {"post_processor": None}})
    assert BOS not in AutoTokenizer.from_pretrained(folder)("Hi")["input_ids"]

    model = orbitquant.load(folder, recipe="none")
    sequences = [model.tokenize(prompt) for prompt in ("Hi", "<s>Hi", HI)]
    sequences += split_text("Hi " * 100, model.prompter, Budget(2, 64))
    sequences += text_windows("Hi " * 30, model.prompter, 64)
    for ids in sequences:
        assert ids[0] == BOS
        assert BOS not in ids[1:]


def save_byte_level(folder, merges, splitter, *, class_name, config, size=0):
    """Saves a byte-level tokenizer that splits a text with `splitter`, and returns it as tokenizer.json describes it."""
    names = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    names += [f"<{index}>" for index in range(len(names), size)]
    described = RawTokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    described.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(splitter), "isolated"), as_bytes])
    described.decoder = decoders.ByteLevel()
    described.save(str(folder / "tokenizer.json"))
    write(folder, {"tokenizer_config.json": {"tokenizer_class": class_name, "bos_token": "<s>"}, "config.json": config})
    return described


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_text", "qwen4_moe"])
def test_qwen_3_5_keeps_a_letter_with_its_combining_mark(tmp_path, model_type):
    merges = [("q", "Ì"), ("qÌ", "ģ")]  # The bytes of U+0301.
    save_byte_level(tmp_path, merges, r"\p{L}+", class_name="Qwen2Tokenizer", config={"model_type": model_type})
    assert len(tokenizer_in(tmp_path).encode("q\u0301")) == 1


def test_a_text_is_split_as_tokenizer_json_says_whatever_class_is_named(tmp_path):
    described = save_byte_level(tmp_path, [("Ċ", "Ċ")], r"\d", class_name="GPT2Tokenizer", config={})
    assert tokenizer_in(tmp_path).encode("\n\n1") == described.encode("\n\n1").ids
    assert len(described.encode("\n\n1").ids) == 2


@pytest.mark.parametrize("model_type, count", [("mistral", 2), ("llama", 4)])
def test_the_wrong_pattern_of_an_old_mistral_folder_is_corrected(tmp_path, model_type, count):
    merges = [("'", "T"), ("'T", "h"), ("'Th", "e")]
    config = {"model_type": model_type, "transformers_version": "4.50.0"}
    save_byte_level(tmp_path, merges, r"(?i:'t)", class_name="PreTrainedTokenizerFast", config=config, size=100_001)
    assert len(tokenizer_in(tmp_path).encode("'The'")) == count


@pytest.mark.parametrize("lists_special_tokens", [True, False])
def test_a_folder_with_only_tekken_json_loads(tiny, tmp_path, lists_special_tokens):
    pieces = [*(bytes([byte]) for byte in range(256)), b"Hi"]
    tekken = {
        "config": {"pattern": r"\p{L}+|.", "default_vocab_size": 30 + len(pieces), "default_num_special_tokens": 30},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(each).decode()} for rank, each in enumerate(pieces)],
    }
    if lists_special_tokens:
        specials = ["<unk>", "<s>", "</s>", "[INST]", "<pad>"]
        tekken["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in enumerate(specials)]
    folder = edited_copy(tiny("mistral"), tmp_path / "model")
    write(folder, {"tekken.json": tekken, "chat_template.jinja": "{{ bos_token }}[INST]{{ messages[0].content }}"})

    model = orbitquant.load(folder, calibration="none")
    assert model.tokenize("Hi!") == [BOS, 30 + 256, 30 + ord("!")]
    assert model.tokenize(HI) == [BOS, 3, 30 + 256]
