"""Images in a chat: through any template, among users' text, and from Python.

Set ORBITQUANT_TEST_TEMPLATES to a folder of real templates to run the property over those that can write an image.
"""

import base64
import re
from itertools import count

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import orbitquant
from orbitquant import InputError
from orbitquant.errors import ContextLengthError
from orbitquant.runtime.store.sources import open_model
from orbitquant.runtime.support.options import LoadOptions, Settings
from orbitquant.runtime.text.chat.image_marks import ShownImage
from orbitquant.runtime.text.prompts import Prompter
from orbitquant.runtime.vision.image import Image
from orbitquant.runtime.vision.processor import ImageText
from tests.text import test_histories as chats
from tests.text.test_histories import READ, round_of, says
from tests.vision.tiny_vision import FIRST_IMAGE_TOKEN, SEEING, noise, png, seeing_folder

MARKER = "[IMG]"
MARKERS = [*dict.fromkeys(seeing.marker for seeing in SEEING.values())]
PARTS = "{% for p in m.content %}{{ '[IMG]' if p.type == 'image' else p.text }}{% endfor %}"
WORDS = "{% for p in m.content %}{{ p.text }}{% endfor %}"


def for_lists(parts, **options):
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return chats.template(content=content, **options)


TEMPLATES = {
    "writes images anywhere": for_lists(PARTS),
    "drops a result's images": for_lists("{% if m.role == 'tool' %}" + WORDS + "{% else %}" + PARTS + "{% endif %}"),
    "refuses a result's images": for_lists(chats.refuse_if("m.role == 'tool'") + PARTS, rules=chats.SYSTEM_FIRST),
    "has two roles": for_lists(PARTS, rules=chats.ALTERNATING + chats.refuse_if("m.role == 'tool'"), lists_tools=False),
    "takes only lists": chats.template(content=PARTS, lists_tools=False),
    "prints lists": chats.TEMPLATES["takes one call at a time"],
}
if chats.EXAMINED is not chats.TEMPLATES:
    TEMPLATES = {name: source for name, source in chats.EXAMINED.items() if any(each in source for each in MARKERS)}


def text(words):
    return {"type": "text", "text": words}


def image_url(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}


def word_image(number, marker=MARKER):
    """An image whose expansion is a word, so that the checks for words cover it."""
    word = f"word{number}x"
    return ShownImage(Image(b"", word.encode().ljust(32), (1, 1), word), marker, ImageText(word, []))


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
@settings(max_examples=chats.EXAMPLES // 2)
@given(chats.histories(), st.sampled_from([None, [READ]]), st.data())
def test_every_image_reaches_the_model_and_a_longer_history_begins_as_the_shorter(source, turns, tools, data):
    marker = next((each for each in MARKERS if each in source), MARKER)
    numbers = count(500)
    shorter = [says("system", "word100x"), says("user", "word101x"), *chats.flat(turns[:2])]
    shorter += [says("assistant", "word102x"), says("user", "word103x")]
    longer = shorter + chats.flat(turns[2:])
    assume(not chats.is_dead_end(source, shorter))
    for message in longer:
        if message["role"] in ("user", "tool"):
            are_images = data.draw(st.lists(st.booleans(), min_size=1, max_size=3))
            parts = [
                word_image(next(numbers), marker) if each else text(f"word{next(numbers)}x") for each in are_images
            ]
            message["content"] = parts

    chat, _ = chats.format_with(source).render(longer, Settings(tools=tools))
    assert set(chats.WORD.findall(chat.text)) == set(chats.WORD.findall(repr(longer)))
    positions = [chat.text.index(shown.expansion.text) for shown in chat.images]
    assert positions == sorted(positions) and len(positions) == repr(longer).count("ShownImage")
    assert marker not in chat.text and "'type'" not in chat.text

    first_turn = chats.rendered(source, shorter[:2], tools=tools)
    if tools and first_turn.find("Reads.") != chat.text.find("Reads."):
        return  # Some of Mistral's templates move the tools to the last turn, with or without images.
    beginning = chats.rendered(source, shorter, tools=tools)
    # Ministral's swaps a message's two parts, but no longer once the next message has been joined to it.
    assert chats.common_words(beginning, chat.text) >= set(chats.WORD.findall(repr(shorter[:-1])))


@pytest.mark.parametrize(
    "content, result",
    [
        (WORDS, "aword1xb"),
        (chats.refuse_if("true"), "aword1xb"),
        (WORDS + "{% for p in m.content if p.type == 'image' %} [IMG]{% endfor %}", "ab word1x"),
    ],
    ids=["dropped", "refused", "written last"],
)
def test_the_template_places_an_image_if_it_can_and_otherwise_it_stays_among_its_words(content, result):
    call, answer = round_of("1")
    messages = [says("user", "Go"), call, answer | {"content": [text("a"), word_image(1), text("b")]}]
    assert f"[tool]{result}</s>" in chats.rendered(for_lists(content), messages, tools=[READ])


def test_a_template_that_takes_only_lists_gets_plain_text_as_one():
    tokenizer = chats.tokenizer_with(chats.template(content=PARTS))
    assert tokenizer.render([says("user", "Hi")]) == "[user]Hi</s>[assistant]"
    assert tokenizer.turn_end_ids == [tokenizer.inner.eos_token_id]


def prompter_of(folder):
    return Prompter(open_model(folder, LoadOptions()))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return orbitquant.load(seeing_folder(tmp_path_factory), calibration="none", max_length=256, threads=1)


@pytest.fixture
def decoded(monkeypatch):
    """The places of the images that are decoded."""
    places = []
    decode = Image.decode
    monkeypatch.setattr(Image, "decode", lambda image: places.append(image.place) or decode(image))
    return places


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "mistral3"])
def test_text_that_spells_an_images_tokens_stays_text_in_every_role(tmp_path_factory, name):
    prompter = prompter_of(seeing_folder(tmp_path_factory, name))
    spelled = SEEING[name].marker + SEEING[name].tokens[0]
    question = [text(spelled), image_url(png()), text(spelled[:3]), text(spelled[3:]), image_url(png(24, 56))]
    messages = [says("system", spelled), says("user", spelled), says("assistant", spelled), says("user", question)]
    request = prompter.check(messages, Settings(), 1024).request
    in_spans = [position for span in request.spans for position in range(span.start, span.end)]
    assert in_spans == [position for position, token in enumerate(request.prompt) if token == FIRST_IMAGE_TOKEN]
    assert prompter.tokenizer.decode(request.prompt).count(SEEING[name].tokens[0]) >= 4
    assert FIRST_IMAGE_TOKEN not in prompter.check(messages[:3], Settings(), 1024).request.prompt


def test_branch_points_count_the_tokens_of_images(tmp_path_factory):
    prompter = prompter_of(seeing_folder(tmp_path_factory, "gemma3"))
    messages = [says("user", [image_url(png()), text("What?")]), says("assistant", "Noise."), says("user", "Sure?")]
    request = prompter.check(messages, Settings(), 1024).request
    endings = [prompter.tokenizer.decode(request.prompt[point:]) for point in request.branch_points]
    assert "]Sure?\n[assistant]" in endings


def test_a_path_a_pillow_image_and_any_base64_give_the_same_reply(model, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    wrapped = base64.encodebytes(png()).decode().replace("\n", "\r\n")
    for_urls = base64.urlsafe_b64encode(png()).decode().rstrip("=")
    parts = [
        image_url(png()),
        {"type": "image_url", "image_url": f"DATA:image/jpeg;charset=utf-8;base64,{wrapped}"},
        {"type": "image_url", "image_url": {"url": f"data:;base64,{for_urls}", "detail": "low"}},
        *({"type": "image", "image": source} for source in (tmp_path / "a.png", str(tmp_path / "a.png"), noise())),
        image_url(png(seed=1)),
    ]
    prompts = [[says("user", [part, text("What?")])] for part in parts]
    keywords = dict(seed=1, max_new_tokens=4, logprobs=0)
    first, *same, other = model.generate_many(prompts, **keywords)
    assert all(result.logprobs == first.logprobs for result in same) and other.logprobs != first.logprobs
    assert model.stream(prompts[0], **keywords).finish().logprobs == first.logprobs
    assert first.prompt_tokens == len(model.tokenize(prompts[0]))


def test_logits_and_scores_depend_on_the_image(model):
    first, second = ([says("user", [image_url(png(seed=seed))])] for seed in (0, 1))
    ids = torch.tensor(model.tokenize(first))
    logits = model.logits(first, prefill=len(ids))
    assert not torch.allclose(logits[-1], model.logits(second)[-1], atol=1e-3)
    torch.testing.assert_close(model.score(first), logits[:-1].log_softmax(1).gather(1, ids[1:, None])[:, 0])


def test_placeholders_never_run_without_their_image(model):
    ids = model.tokenize([says("user", [image_url(png())])])
    for call in (model.generate, model.stream, model.logits, model.score):
        for prompt in (ids, SEEING["qwen3_vl"].marker):
            with pytest.raises(InputError, match="stands for an image"):
                call(prompt)
    with pytest.raises(InputError, match="the negative prompt has an image"):
        model.generate("Hi", negative_prompt=[says("user", [image_url(png())])], cfg_scale=2)


@pytest.mark.parametrize(
    "role, part, cause",
    [
        ("user", image_url(png()[:-100]), "is cut short or damaged"),
        ("tool", image_url(b"<svg/>"), "is not a PNG"),
        ("user", {"type": "image_url", "image_url": {"url": "data:image/png;base64,é!"}}, "is not valid base64"),
        ("user", {"type": "image_url", "image_url": {"url": __file__}}, "is not a data URL"),
        ("user", {"type": "image", "url": "a.png"}, "with a path or a PIL image"),
        ("user", image_url(png(1000, 2)), "a shape that this model cannot take"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_place(model, role, part, cause):
    with pytest.raises(InputError, match=f"^image 2 of message 2 .*{cause}"):
        model.stream([says("user", "Hi"), says(role, [image_url(png()), text("And"), part])])


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_only_users_and_tools_show_images(model, role):
    with pytest.raises(InputError, match="image 1 of message 1 is in neither"):
        model.generate([says(role, [image_url(png())]), says("user", "Hi")])


def test_a_history_is_decoded_once_for_each_client_and_never_if_it_is_too_long(model, decoded):
    def check(seeds, **keywords):
        messages = [says("user", [image_url(png(seed=seed))]) for seed in seeds]
        return model.prompter.check(messages, Settings(**keywords), 256)

    check([10])
    check([10, 11])
    check([10], cache_salt="another")
    assert decoded == ["image 1 of message 1", "image 1 of message 2", "image 1 of message 1"]
    with pytest.raises(ContextLengthError, match=r"has \d+ tokens"):
        check(range(20, 35))
    with pytest.raises(ContextLengthError, match="the images of the prompt take far more"):
        model.generate([says("user", [image_url(png(seed=12))] * 100 + [image_url(b"never read")])])
    assert len(decoded) == 3


def test_a_model_that_cannot_see_refuses_a_users_image_and_reads_a_note_for_a_tools(tiny):
    folder = open_model(tiny(tokenizer=True), LoadOptions())
    prompter = Prompter(folder)
    with pytest.raises(InputError, match=f"image 1 of message 1 .*{re.escape(folder.blindness)}"):
        prompter.encode([says("user", [image_url(png())])], 1024)
    call, result = round_of("1")
    ids = prompter.encode([says("user", "Go"), call, result | {"content": [text("See:"), image_url(b"?")]}], 1024).ids
    assert "See:\n[The tool's image is left out" in prompter.tokenizer.decode(ids)
