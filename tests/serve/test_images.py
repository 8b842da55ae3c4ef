"""Images in the three protocols."""

import base64
import json

import pytest

import orbitquant
from orbitquant.runtime.serve import counting, intake
from orbitquant.runtime.serve.catalog import Catalog
from orbitquant.runtime.serve.request_log import RequestLog
from tests.serve.conftest import borrowed, serving, wait_until
from tests.vision.tiny_vision import png, seeing_folder

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
each_route = pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
USERS_PLACES = {CHAT: "image 1 of message 1", RESPONSES: "input[0].content[1]", MESSAGES: "block 2 of message 1"}
RESULTS_PLACES = {
    CHAT: "image 1 of message 3",
    RESPONSES: "input[2].output[1]",
    MESSAGES: "block 2 of block 1 of message 3",
}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return orbitquant.load(seeing_folder(tmp_path_factory), calibration="none", max_length=512, threads=1)


@pytest.fixture(scope="module")
def logged():
    return []


@pytest.fixture(scope="module")
def url(seeing, model, logged):
    catalog = Catalog([borrowed(seeing, "seeing"), borrowed(model, "blind")])
    with serving(catalog, 2, log=RequestLog(logged.append)) as address:
        yield address


def content(route, words, image):
    """Words and an image, which is given as its file's bytes or as an address."""
    if image is None:
        return words
    encoded = base64.b64encode(image).decode() if isinstance(image, bytes) else None
    url = f"data:image/png;base64,{encoded}" if encoded else image
    if route == CHAT:
        return [{"type": "text", "text": words}, {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}]
    if route == RESPONSES:
        return [{"type": "input_text", "text": words}, {"type": "input_image", "image_url": url, "detail": "auto"}]
    source = {"type": "base64", "media_type": "image/png", "data": encoded} if encoded else {"type": "url", "url": url}
    return [{"type": "text", "text": words}, {"type": "image", "source": source}]


def body(route, users=None, tools=None, **fields):
    """A question and a tool's result, each with any image."""
    question = {"role": "user", "content": content(route, "Look", users)}
    result = content(route, "Here", tools)
    fields = {"model": "seeing", "seed": 1, "ignore_eos": True, "max_tokens": 8} | fields
    function = {"name": "see", "arguments": "{}"}
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "a", **function}
        return {"input": [question, call, {"type": "function_call_output", "call_id": "a", "output": result}]} | fields
    if route == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
        return {"messages": [question, call, {"role": "tool", "tool_call_id": "a", "content": result}]} | fields
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "see", "input": {}}]}
    answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": result}]}
    return {"messages": [question, call, answer]} | fields


def refusal(response):
    assert response.status_code == 400
    return response.json()["error"]["message"]


def test_all_routes_give_the_reply_and_the_count_that_python_does(http, seeing):
    images = png(), png(24, 56, seed=1)
    expected = seeing.generate(body(CHAT, *images)["messages"], seed=1, ignore_eos=True, max_new_tokens=8)
    chat, response, message = (http.post(each, json=body(each, *images)).json() for each in (CHAT, RESPONSES, MESSAGES))
    assert chat["choices"][0]["message"]["content"] == expected.text
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == expected.text

    counts = [
        chat["usage"]["prompt_tokens"],
        response["usage"]["input_tokens"],
        message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"],
        http.post("/tokenize", json=body(CHAT, *images)).json()["count"],
        http.post(f"{RESPONSES}/input_tokens", json=body(RESPONSES, *images)).json()["input_tokens"],
        http.post(f"{MESSAGES}/count_tokens", json=body(MESSAGES, *images)).json()["input_tokens"],
    ]
    assert counts == [expected.prompt_tokens] * 6
    for others in (images[::-1], (images[0], png(24, 56, seed=2))):
        other = http.post(CHAT, json=body(CHAT, *others)).json()
        assert other["choices"][0]["message"]["content"] != expected.text


@each_route
def test_a_cut_image_is_refused_before_a_stream_begins_and_is_quoted_nowhere(http, logged, route):
    cut = png()[:-100]
    logged.clear()
    users = refusal(http.post(route, json=body(route, cut, stream=True)))
    tools = refusal(http.post(route, json=body(route, png(), cut, stream=True)))
    assert users.startswith(f"{USERS_PLACES[route]} is cut short")
    assert tools.startswith(f"{RESULTS_PLACES[route]} is cut short")
    wait_until(lambda: sum("is cut short" in line for line in logged) == 2)
    assert not any("iVBOR" in line or "warning" in line for line in [users, tools, *logged])


@each_route
def test_no_path_or_address_is_followed(http, url, tmp_path, logged, route):
    file = tmp_path / "a.png"
    file.write_bytes(png())
    for address in (str(file), file.as_uri(), f"{url}/fetched.png"):
        message = refusal(http.post(route, json=body(route, address)))
        assert message.startswith(USERS_PLACES[route]) and "is followed" in message and address not in message
        assert http.post(route, json=body(route, tools=address)).status_code == 200
    assert not any("fetched.png" in line for line in logged)

    pythons_form = [{"role": "user", "content": [{"type": "image", "image": str(file)}]}]
    assert refusal(http.post(route, json={"input" if route == RESPONSES else "messages": pythons_form}))


@each_route
def test_a_model_that_cannot_see_refuses_only_a_users_image(http, route):
    assert "has no vision tower" in refusal(http.post(route, json=body(route, png(), model="blind")))
    count_route = {CHAT: "/tokenize", RESPONSES: f"{route}/input_tokens", MESSAGES: f"{route}/count_tokens"}[route]
    with_note, without = (http.post(count_route, json=body(route, tools=each, model="blind")) for each in (png(), None))
    key = "count" if route == CHAT else "input_tokens"
    note = "\n[The tool's image is left out here, because you can read only text.]"
    assert with_note.json()[key] == without.json()[key] + len(note)


def test_too_many_images_get_the_error_at_which_agents_compact(http):
    fields = body(MESSAGES, png())
    fields["messages"][0]["content"] *= 200
    assert refusal(http.post(MESSAGES, json=fields)).startswith("prompt is too long")


@each_route
def test_images_count_only_against_the_larger_limit_of_a_body(http, monkeypatch, route):
    monkeypatch.setattr(intake, "MAX_REQUEST_BYTES", 2000)
    monkeypatch.setattr(intake, "MAX_BODY_BYTES", 20_000)
    assert http.post(route, json=body(route, png(), png(seed=1))).status_code == 200
    assert http.post(route, json=body(route, png(100, 100))).status_code == 413
    assert http.post(route, content=json.dumps(body(route, png())) + " " * 2000).status_code == 413


def test_the_images_that_the_server_holds_are_limited(http, monkeypatch):
    image = png(20, 20)
    monkeypatch.setattr(intake, "MAX_OPEN_IMAGE_BYTES", 2 * len(image))
    assert [http.post(CHAT, json=body(CHAT, users=image)).status_code for _ in range(2)] == [200, 200]
    assert http.post(CHAT, json=body(CHAT, users=image, tools=image)).status_code == 429


def test_the_bytes_of_an_image_do_not_keep_it_from_being_counted(http, monkeypatch):
    monkeypatch.setattr(counting, "MAX_COUNTED_PAST_CONTEXT", 0)
    assert http.post(f"{MESSAGES}/count_tokens", json=body(MESSAGES, png(100, 100))).status_code == 200
