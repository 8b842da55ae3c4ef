"""Models from the hub: what is fetched and when, and `pull`, `list` and `rm`."""

import json
import shutil

import pytest

import orbitquant
from orbitquant import InputError
from orbitquant.files import cache_folder
from orbitquant.runtime.store import cache
from orbitquant.runtime.store.repository import find_repository
from tests.tiny_models import edited_copy

NAME, QUICK = "org/tiny", ("--calibration", "none")


def reply(name=NAME, **options):
    return orbitquant.load(name, calibration="none", **options).generate("Hi", seed=1, max_new_tokens=8).token_ids


def listed(cli):
    return json.loads(cli("list", "--json")[1])["models"]


@pytest.fixture
def first(tiny, hub):
    hub.publish(NAME, folder := tiny(tokenizer=True))
    return folder


@pytest.fixture
def second(tiny):
    return tiny(tokenizer=True, spread=0.1)


def test_a_quantized_model_needs_neither_the_hub_nor_its_source(first, hub, tmp_path):
    expected = reply()
    shutil.rmtree(tmp_path / "downloads")
    hub.asked.clear()
    assert reply() == expected == reply(first) and not hub.asked


@pytest.mark.parametrize(
    "change, cause",
    [(dict(model_type="mamba"), "model_type"), (dict(quantization_config={"quant_method": "gptq"}), "gptq")],
)
def test_a_config_is_judged_before_any_weight_is_fetched(first, hub, tmp_path, change, cause):
    hub.publish(NAME, edited_copy(first, tmp_path / "odd", config=lambda settings: settings.update(change)))
    with pytest.raises(InputError, match=cause):
        reply()
    assert not any("safetensors" in path for path in hub.asked)


def test_only_the_weights_in_use_are_fetched(first, hub, tmp_path):
    hub.publish(NAME, folder := edited_copy(first, tmp_path / "variants"))
    shutil.copy(folder / "model.safetensors", folder / "model.fp16.safetensors")
    assert reply() and not any("fp16" in path for path in hub.asked)


def test_a_gated_model_is_refused_with_the_way_to_get_access(first, hub):
    hub.gated.add(NAME)
    with pytest.raises(InputError, match=f"Ask for access at https://huggingface.co/{NAME}, and log in"):
        reply()


def test_named_templates_are_fetched_and_found_again_without_the_hub(first, hub, tmp_path):
    hub.publish(NAME, folder := edited_copy(first, tmp_path / "named"))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("Tools")
    assert orbitquant.load(NAME, calibration="none").prompter.tokenizer.inner.chat_template["tool_use"] == "Tools"

    [downloads] = (tmp_path / "downloads").glob("models--*")
    (downloads / "refs").mkdir(exist_ok=True)
    (downloads / "refs" / "main").write_text(hub.publish(NAME, folder))  # As another program leaves it.
    shutil.rmtree(cache_folder() / "notes")
    hub.commits.clear()
    assert "additional_chat_templates/tool_use.jinja" in find_repository(NAME).files


def test_a_stalled_hub_is_given_up_on(first, hub, monkeypatch):
    monkeypatch.setattr("orbitquant.runtime.store.repository.HUB_TIMEOUT_S", 0.2)
    hub.answering.clear()
    with pytest.raises(InputError, match="did not supply"):
        reply()


def test_only_pull_updates_and_a_failed_one_changes_nothing(cli, refusal, first, second, hub):
    old_commit, old = hub.publish(NAME, first), reply()
    hub.publish(NAME, second)
    hub.refused.add("model.safetensors")
    assert "model.safetensors of org/tiny" in refusal("pull", NAME, *QUICK) and reply() == old
    hub.refused.clear()
    assert reply() == old and cli("pull", NAME, *QUICK)[0] == 0
    assert reply() == reply(second) != old == reply(revision=old_commit)


def test_the_same_content_is_stored_once_and_stays_until_its_last_name_goes(cli, refusal, first):
    reply(), reply(first)
    assert len(list((cache_folder() / "models").iterdir())) == 1
    assert {model["name"] for model in listed(cli) if model["bytes"] > 0} == {NAME, str(first)}
    assert NAME in cli("list")[1] and "freed 0.0 MB" in cli("rm", NAME)[2]
    assert "freed 0.0 MB" not in cli("rm", first)[2] and (first / "model.safetensors").exists()
    assert not listed(cli) and not list(cache_folder().glob("models/*"))
    assert "orbitquant list" in refusal("rm", "../..")


def test_a_copy_from_an_earlier_release_is_listed_and_removed(cli, first):
    reply()
    shutil.rmtree(cache_folder() / "notes")
    assert [model["name"] for model in listed(cli)] == [NAME]
    assert cli("rm", NAME)[0] == 0 and not list(cache_folder().glob("models/*"))


def test_a_better_quantizer_replaces_the_copy(first, monkeypatch):
    reply()
    [older] = (cache_folder() / "models").iterdir()
    monkeypatch.setattr(cache, "QUANTIZER_VERSION", cache.QUANTIZER_VERSION + 1)
    reply()
    [newer] = (cache_folder() / "models").iterdir()
    assert newer != older
