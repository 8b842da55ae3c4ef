"""Who may use the server, and what one client can learn of another."""

import socket
from urllib.parse import urlsplit

import httpx
import pytest

from orbitquant.runtime.serve.access import Access
from tests.serve.conftest import serving
from tests.serve.test_protocol import CHAT, COMPLETIONS

PAGE = "http://page.test"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
ROUTES = [
    *(("POST", path) for path in (CHAT, COMPLETIONS, "/v1/responses", "/v1/embeddings", "/tokenize")),
    *(("GET", path) for path in ("/v1/models", "/health", "/metrics", "/absent")),
    ("OPTIONS", CHAT),
]


def direct(url):
    return httpx.Client(base_url=url, timeout=60, trust_env=False)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def health_status(http, **headers):
    return http.get("/health", headers=headers).status_code


@pytest.mark.parametrize(
    "header, value",
    [
        *(("Origin", origin) for origin in (PAGE, "null", "", "http://localhost:1", "http://localhost.page.test")),
        *(("Host", host) for host in ("page.test", "localhost.page.test", "127.0.0.1.page.test:80", "192.0.2.1")),
        *(("Host", host) for host in ("page.test@localhost", "localhost/page.test", "[::1", "[2001:db8::1]:80")),
    ],
)
def test_a_foreign_origin_or_host_is_refused_on_every_route(http, header, value):
    headers = {header: value, "Content-Type": "text/plain"} | PREFLIGHT
    for method, path in ROUTES:
        response = http.request(method, path, headers=headers, content='{"prompt": "Hi"}')
        assert response.status_code == 403, path
        assert response.json()["error"]["code"] == f"{header.lower()}_not_allowed"


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost.:80", "app.localhost:1", "127.0.0.2", "[::1]:8000", "0.0.0.0"]
)
def test_a_local_host_is_served_and_so_is_its_own_origin(http, host):
    assert health_status(http, Host=host) == 200
    assert health_status(http, Host=host, Origin=f"http://{host}") == 200


def test_a_request_without_a_host_is_served(url):
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_an_allowed_origin_is_served_and_may_read_the_answer(model):
    with serving(model, 0, access=Access(origins=[PAGE])) as url, direct(url) as http:
        preflight = http.options(CHAT, headers={"Origin": PAGE} | PREFLIGHT)
        answer = http.post("/tokenize", json={"prompt": "Hi"}, headers={"Origin": PAGE})
        for response in (preflight, answer):
            assert response.status_code == 200
            assert response.headers["access-control-allow-origin"] == PAGE
        assert health_status(http, Host="page.test") == 200
        for other in ("https://page.test", "http://page.test:81", "null"):
            assert health_status(http, Origin=other) == 403


@pytest.mark.parametrize(
    "access, by_other_name, from_own_origin, from_null",
    [
        (Access(api_keys=["key"]), 200, 200, 403),
        (Access(is_loopback=False), 200, 403, 403),
        (Access(origins=["*"]), 403, 403, 200),
        (Access(host="Page.test"), 200, 200, 403),
    ],
    ids=["a key", "a network", "any origin", "its own name"],
)
def test_what_each_flag_opens(model, access, by_other_name, from_own_origin, from_null):
    with serving(model, 0, access=access) as url, direct(url) as http:
        assert health_status(http, Host="page.test") == by_other_name
        assert health_status(http, Host="page.test", Origin=PAGE) == from_own_origin
        assert health_status(http, Origin="null") == from_null


def cached_tokens(http, prompt, headers=None, **fields):
    answer = http.post(COMPLETIONS, json=dict(prompt=prompt, max_tokens=1, **fields), headers=headers).json()
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_each_of_several_keys_is_accepted_and_has_its_own_cache(model):
    with serving(model, 0, access=Access(api_keys=["ann", "bob"])) as url, direct(url) as http:
        found = [cached_tokens(http, "The PIN is 1234.", bearer(key)) for key in ("ann", "bob", "ann")]
        assert found == [0, 0, 16]
        assert http.get("/v1/models", headers=bearer("eve")).status_code == 401


def test_prompts_are_shared_only_under_the_same_key_user_and_salt(http):
    clients = [
        {},
        dict(headers=bearer("a")),
        dict(headers=bearer("b")),
        dict(headers={"Authorization": "Basic YTpi"}),
        dict(headers={"x-api-key": "c"}),
        dict(user="a"),
        dict(safety_identifier="b"),
        dict(cache_salt="a"),
        dict(user="a", cache_salt="b"),
        dict(user="ab"),
    ]
    for client in clients:
        prompt = "~ My PIN is 1234"
        assert cached_tokens(http, prompt, **client) <= 1, client  # Earlier tests have left the start token.
        assert cached_tokens(http, prompt, **client) == 16, client


def test_a_scored_prompt_stays_with_its_client(http):
    cached_tokens(http, "Scored PIN: 1234", bearer("scorer"), echo=True, logprobs=0)
    assert cached_tokens(http, "Scored PIN: 1234", bearer("guesser")) == 0


def test_the_keyword_keeps_prompts_apart_in_python_too(model):
    results = [model.generate("Salted PIN: 1234", max_new_tokens=1, cache_salt=salt) for salt in "aba"]
    assert [result.cached_tokens for result in results] == [0, 0, 16]
