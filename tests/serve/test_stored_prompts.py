"""What one server has kept on disk, the next one gives to the same client and to no other."""

import httpx

import orbitquant
from tests.serve.conftest import serving
from tests.tiny_models import random_ids


def test_a_later_server_gives_each_client_only_its_own_prompts(tiny, monkeypatch, tmp_path):
    monkeypatch.setattr("orbitquant.runtime.engine.disk.disk_cache.prompts_folder", lambda: tmp_path)
    body = {"prompt": random_ids(200), "max_tokens": 1}

    def cached_tokens(key):
        options = dict(calibration="none", threads=1, disk_cache=1)
        with orbitquant.load(tiny(tokenizer=True), **options) as model, serving(model, 1) as url:
            answer = httpx.post(f"{url}/v1/completions", json=body, headers={"x-api-key": key}, trust_env=False)
        return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(key) for key in ("ann", "bob", "ann")] == [0, 0, 199]
