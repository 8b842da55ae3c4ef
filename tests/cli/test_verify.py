import json
import math
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import orbitquant
from orbitquant.files import MANIFEST, sha256
from orbitquant.runtime.engine.pages import PagePool
from orbitquant.runtime.verify.metrics import TextScorer, decisions
from tests.tiny_models import edited_copy

WEIGHTS = "weights-00001.safetensors"


@pytest.fixture(scope="module")
def source(tiny):
    return tiny(tokenizer=True, spread=0.1)


@pytest.fixture
def folder(source, tmp_path):
    return shutil.copytree(orbitquant.load(source).placed.folder.path, tmp_path / "model")


@pytest.fixture
def verify(cli, folder, source, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("A short text is enough for a tiny model.")

    def call(*flags):
        status, out, _ = cli("verify", "--model", folder, "--against", source, "--text-file", text, "--json", *flags)
        receipt = json.loads(out)
        assert status == (0 if receipt["passed"] else 1)
        return receipt

    return call


def test_an_intact_model_passes_with_a_full_receipt(verify, folder, source):
    receipt = verify("--kv", "int8")
    assert receipt["passed"] and 0 < receipt["text"]["mean_kl"] < receipt["text"]["p99_kl"]
    assert receipt["model"]["files"][WEIGHTS] == sha256(folder / WEIGHTS) and receipt["arithmetic"]["cache"] == "int8"
    assert receipt["source"]["files"]["model.safetensors"] == sha256(source / "model.safetensors")
    assert {name: case["prompt_tokens"] for name, case in receipt["cases"].items()} == dict(
        short=16, long=1100, growing=240
    )
    assert all(len(case["steps"]) == 32 and case["cache_rows_lost"] == 0 for case in receipt["cases"].values())


def test_a_source_that_does_not_fit_is_refused_once_the_files_are_checked(folder, cli, refusal, monkeypatch):
    monkeypatch.setattr("orbitquant.runtime.verify.receipt.free_bytes", lambda device: 100_000)
    command = ("verify", "--model", folder, "--device", "cpu")
    assert re.search(r"match its manifest.* takes 0\.5 MB in float32, and cpu has 0\.1 MB free", refusal(*command))
    (folder / "generation_config.json").write_text("{}")
    status, out, _ = cli(*command)
    assert status == 1 and "generation_config.json" in out


def test_the_source_against_itself_is_exact_on_its_own_text(cli, source):
    flags = "--recipe", "none", "--backend", "torch", "--dtype", "fp32", "--max-length", 64, "--json"
    receipt = json.loads(cli("verify", "--model", source, *flags)[1])
    assert receipt["passed"] and all(case["greedy_identical"] for case in receipt["cases"].values())
    assert all(step["within_strict_tolerance"] for case in receipt["cases"].values() for step in case["steps"])


def test_a_person_sees_each_judged_figure_beside_its_limit(cli, folder, source):
    status, out, _ = cli("verify", "--model", folder, "--against", source, "--max-length", 64)
    assert status == 0 and re.search(r"mean KL on the text +[\d.]+ ± [\d.]+ +0\.5 +ok", out) and "information" in out


def test_a_source_with_other_hashes_fails(cli, folder, source, tmp_path):
    other = edited_copy(source, tmp_path / "other", tensors=lambda tensors: tensors["model.norm.weight"].mul_(1.01))
    status, out, _ = cli("verify", "--model", folder, "--against", other, "--max-length", 64)
    assert status == 1 and "the hashes of its weights differ" in out


def test_without_its_source_a_folders_files_are_still_checked(cli, refusal, folder):
    manifest = json.loads((folder / MANIFEST).read_text())
    (folder / MANIFEST).write_text(json.dumps(manifest | {"source": {"name": "/elsewhere/model"}}))
    assert "match its manifest, but nothing was measured" in refusal("verify", "--model", folder)
    (folder / "chat_template.jinja").write_text("other")
    status, out, _ = cli("verify", "--model", folder)
    assert status == 1 and "chat_template.jinja" in out


def test_a_text_file_can_be_covered_whole(verify, tmp_path):
    (tmp_path / "text.txt").write_text("ten bytes." * 250)
    counts = [verify("--max-length", 64, *flags)["text"]["tokens"] for flags in ((), ("--text-tokens", 0))]
    assert counts == [2048 + 33, 2500 + 40]  # Each window begins with a BOS.


@pytest.mark.parametrize(
    "name, damage, cause",
    [
        ("model.layers.1.self_attn.o_proj.tiles", lambda tiles: tiles.roll(1, 0), "o_proj is"),
        ("lm_head.coarse.tiles", lambda tiles: tiles.roll(1, 0), "lm_head.coarse is"),
        ("model.layers.0.mlp.down_proj.scales", torch.zeros_like, "down_proj is 100% off"),
        ("model.layers.0.mlp.down_proj.scales", lambda scales: scales * math.nan, "NaN"),
        ("model.norm.weight", torch.neg, "mean KL"),
    ],
)
def test_damage_fails_even_under_a_matching_hash(verify, folder, name, damage, cause):
    [path] = (path for path in folder.glob("*.safetensors") if name in load_file(path))
    tensors = load_file(path)
    old = sha256(path)
    save_file(tensors | {name: damage(tensors[name])}, path)
    assert "SHA-256" in verify()["failures"][0]
    manifest = folder / MANIFEST
    manifest.write_text(manifest.read_text().replace(old, sha256(path)))
    assert cause in " ".join(verify("--max-length", 64)["failures"])


def test_a_changed_companion_file_fails(verify, folder):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert verify("--max-length", 64)["failures"] == ["chat_template.jinja is missing or not what the manifest lists."]


def test_a_cache_that_loses_rows_as_it_grows_fails(verify, monkeypatch):
    def lossy(pool, size, resize=PagePool.resize):
        resize(pool, size)
        [*pool.caches.values()][1].tensors()[-1][0, :, 7:10] = 0  # The values, or their scales.

    monkeypatch.setattr(PagePool, "resize", lossy)
    assert "the cache lost 3 row(s) after the growing prompt." in verify()["failures"]


def test_a_stricter_limit_fails(verify):
    assert not verify("--max-kl", 1e-6, "--max-length", 64)["passed"]


def test_another_model_is_refused_as_the_source(refusal, folder, tiny):
    assert "other tensors" in refusal("verify", "--model", folder, "--against", tiny("qwen3"))


def test_metrics_on_numbers_worked_by_hand():
    reference = torch.tensor([[0.75, 0.25], [0.6, 0.4]]).log()
    logits = torch.tensor([[0.5, 0.5], [0.4, 0.6]]).log()
    scorer = TextScorer()
    scorer.add([0, 1], reference, logits)
    score = scorer.score()
    assert score.mean_kl == pytest.approx((0.130812 + 0.081093) / 2, rel=1e-4)
    assert (score.perplexity, score.source_perplexity, score.top1_agreement) == pytest.approx((2, 4, 0.5))
    (step,) = decisions(torch.tensor([[5.0, 2.0, 1.0]]), torch.tensor([[4.5, 2.0, 2.0]]))
    assert (step.margin, step.largest_error, step.bound, step.within_strict_tolerance) == (3, 1, 1, False)
