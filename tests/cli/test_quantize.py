import errno
import json
import resource
import shutil
import subprocess
import sys

import pytest
import torch

import orbitquant
from orbitquant import InputError
from orbitquant.files import MANIFEST, sha256
from orbitquant.runtime.quantize.job import QuantizeJob
from orbitquant.runtime.verify.metrics import divergences
from tests.tiny_models import FAMILIES, edited_copy, random_ids, reference_logits

TEXT = "".join(f"Line {number} of the text that a user might calibrate on.\n" for number in range(12))


def digests(folder):
    return {path.name: sha256(path) for path in folder.glob("[!.]*")}


@pytest.fixture
def source(tiny, tmp_path):
    """A copy of a model, which must come through the test unchanged."""
    folder = edited_copy(tiny(tokenizer=True), tmp_path / "source")
    before = digests(folder)
    yield folder
    assert digests(folder) == before


@pytest.fixture
def command(source, tmp_path):
    return "quantize", "--model", source, "--output", tmp_path / "out", "--calibration", "none"


def test_the_folder_is_self_contained_and_lists_its_files(cli, tiny, tmp_path):
    source = edited_copy(tiny(tokenizer=True), tmp_path / "source")
    out = tmp_path / "out"
    assert cli("quantize", "--model", source, "--output", out, "--calibration", "quick")[:2] == (0, "")
    ask = dict(prompt=[{"role": "user", "content": "Hi"}], seed=0, max_new_tokens=30)
    expected = orbitquant.load(source).generate(**ask)
    shutil.rmtree(source)
    assert orbitquant.load(out).generate(**ask).token_ids == expected.token_ids
    manifest = json.loads((out / MANIFEST).read_text())
    assert (manifest["format_version"], manifest["recipe"], manifest["calibration"]) == (3, "w4a8", "quick")
    assert manifest["files"] | {MANIFEST: sha256(out / MANIFEST)} == digests(out)


@pytest.mark.parametrize("family", FAMILIES)
def test_full_calibration_beats_none(cli, tiny, tmp_path, device, family):
    # A token that a near tie sends to another of gpt-oss's few experts would outweigh all rounding, so all are chosen.
    changes = dict(num_experts_per_tok=6) if family.startswith("gpt_oss") else {}
    folder = tiny(family, spread=0.1, **changes)
    ids = random_ids(32)
    errors = {}
    for calibration in ("none", "full"):
        flags = ["--calibration", "none"] if calibration == "none" else []
        assert (
            cli("quantize", "--model", folder, "--output", tmp_path / calibration, "--device", device, *flags)[0] == 0
        )
        errors[calibration] = divergences(
            reference_logits(folder, ids), orbitquant.load(tmp_path / calibration).logits(ids)
        )
    assert errors["full"].mean() < errors["none"].mean()


def test_a_calibration_file_decides_the_result_however_it_is_saved(cli, source, tmp_path):
    def weights(name, content):
        path = tmp_path / f"{name}.txt"
        path.write_bytes(content)
        assert cli("quantize", "--model", source, "--output", tmp_path / name, "--calibration-file", path)[0] == 0
        return sha256(tmp_path / name / "weights-00001.safetensors")

    clean = weights("clean", TEXT.encode())
    windows = weights("windows", TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert clean == windows != weights("other", TEXT.upper().encode())


def test_w8_is_close_to_the_source(cli, command, source, tmp_path):
    cli(*command, "--recipe", "w8")
    ids = random_ids(20)
    assert divergences(reference_logits(source, ids), orbitquant.load(tmp_path / "out").logits(ids)).mean() < 0.01


def test_only_an_earlier_output_is_overwritten_and_only_on_request(cli, refusal, command, tmp_path):
    assert cli(*command)[0] == 0
    assert "--overwrite" in refusal(*command)
    assert cli(*command, "--overwrite", "--recipe", "w8")[0] == 0
    assert json.loads((tmp_path / "out" / MANIFEST).read_text())["recipe"] == "w8"
    assert "quantized already" in refusal("quantize", "--model", tmp_path / "out", "--output", tmp_path / "twice")


@pytest.mark.parametrize("output", ["source", "source/inside", ".", "link", "absent/out", "source/config.json"])
def test_a_bad_output_is_refused_before_the_work(refusal, source, tmp_path, output):
    (tmp_path / "link").symlink_to(source)
    assert "Choose another" in refusal(
        "quantize", "--model", source, "--output", tmp_path / output, "--overwrite"
    ).replace("choose", "Choose")


def test_a_full_disk_leaves_nothing_and_a_rerun_works(cli, command, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        status, _, err = cli(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "cannot write" in err and [path.name for path in tmp_path.iterdir()] == ["source"]
    assert cli(*command)[0] == 0


def test_a_killed_run_keeps_the_old_output_and_a_rerun_cleans_up(cli, command, tmp_path):
    cli(*command)
    before = digests(tmp_path / "out")
    killed_before_the_manifest = (
        "import os; from orbitquant.formats import manifest; from orbitquant.runtime.cli.main import main;"
        "manifest.write_json = lambda *_: os.kill(os.getpid(), 9); main()"
    )
    arguments = [*map(str, command), "--overwrite", "--recipe", "w8"]
    assert subprocess.run([sys.executable, "-c", killed_before_the_manifest, *arguments], check=False).returncode == -9
    assert digests(tmp_path / "out") == before and len(list(tmp_path.glob("out/.*"))) == 1
    assert cli(*arguments)[0] == 0 and not list(tmp_path.rglob(".*"))


def test_a_changed_or_newer_folder_is_refused(cli, command, tmp_path):
    cli(*command)
    manifest = tmp_path / "out" / MANIFEST
    weights = tmp_path / "out/weights-00001.safetensors"
    assert torch.isfinite(orbitquant.load(tmp_path / "out").logits([5])).all()
    weights.write_bytes(weights.read_bytes()[:-4] + b"rot!")
    with pytest.raises(InputError, match="SHA-256"):
        orbitquant.load(tmp_path / "out")
    manifest.write_text(manifest.read_text().replace('"format_version": 3', '"format_version": 4'))
    with pytest.raises(InputError, match="Upgrade"):
        orbitquant.load(tmp_path / "out")


def test_a_missing_file_is_refused_and_a_changed_one_named(cli, command, tmp_path):
    cli(*command)
    config = tmp_path / "out/config.json"
    config.write_text(config.read_text().replace("10000.0", "500.0"))
    with pytest.warns(UserWarning, match=r"config\.json changed"):
        orbitquant.load(tmp_path / "out")
    (tmp_path / "out/tokenizer_config.json").unlink()
    with pytest.raises(InputError, match=r"tokenizer_config\.json is missing"):
        orbitquant.load(tmp_path / "out")


@pytest.fixture
def meanwhile(monkeypatch):
    """Has something happen while the weights are being quantized."""
    weights = QuantizeJob.weights
    return lambda event: monkeypatch.setattr(QuantizeJob, "weights", lambda job: (event(), weights(job))[1])


@pytest.mark.parametrize("exists", [True, False])
def test_files_saved_into_the_output_meanwhile_are_kept(cli, command, meanwhile, tmp_path, exists):
    def save():
        out.mkdir(exist_ok=True)
        for name in ("notes.txt", "generation_config.json"):
            (out / name).write_text("mine")

    out = tmp_path / "out"
    assert not exists or cli(*command)[0] == 0
    meanwhile(save)
    assert cli(*command, "--overwrite")[0] == 0 and orbitquant.load(out)
    assert (out / "notes.txt").read_text() == (out / "generation_config.json.kept-1").read_text() == "mine"


def test_a_finished_result_that_cannot_be_moved_is_kept(cli, command, meanwhile, tmp_path):
    meanwhile(lambda: (tmp_path / "out").write_text("mine"))
    status, _, err = cli(*command)
    [kept] = tmp_path.glob("out.finished-*")
    assert status == 2 and str(kept) in err and orbitquant.load(kept)


def test_an_existing_folder_is_written_in_place_as_a_mount_point_must_be(cli, command, tmp_path):
    (tmp_path / "out/lost+found").mkdir(parents=True)
    inode = (tmp_path / "out").stat().st_ino
    assert cli(*command)[0] == 0 and (tmp_path / "out").stat().st_ino == inode
    (tmp_path / "out" / MANIFEST).write_text("{")
    assert cli(*command, "--overwrite")[0] == 0 and orbitquant.load(tmp_path / "out")
    assert not list(tmp_path.glob("out/*.kept-*"))


def test_a_file_system_without_locks_will_do(cli, command, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    assert cli(*command)[0] == 0
