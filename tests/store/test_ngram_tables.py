"""An n-gram table stays on disk, in any form that a source has it in, and damage to it never passes in silence."""

import errno
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import orbitquant
from orbitquant import InputError
from orbitquant.formats import checksums, ngram_rows
from orbitquant.formats.ngram_rows import open_rows, record_bytes, write_rows
from orbitquant.formats.tensor_files import TensorFiles
from orbitquant.runtime.engine.sizes import PREFILL_CHUNKS
from orbitquant.runtime.families import describe
from orbitquant.runtime.network.ngram_table import NgramTable
from orbitquant.runtime.serve.served_model import open_served_model
from orbitquant.runtime.store import disk_space, room
from orbitquant.runtime.store.sizes import ngram_table_bytes
from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.verify.weights import tensor_errors
from tests.backends import relative_error
from tests.tiny_models import edited_copy, random_ids

HASHES = "model.layers.0.ple.ple_embedding"
TABLE = f"{HASHES}.ngram_embedding"
FILE = "ngrams-00001.safetensors"
EXACT = dict(recipe="none", backend="torch", dtype="fp32", device="cpu")
QUICKLY = dict(calibration="none", device="cpu", threads=1)
IDS = random_ids(12)


@pytest.fixture(scope="module")
def source(tiny):
    return tiny("qwen4_moe_text", tokenizer=True)


@pytest.fixture(scope="module")
def model(source):
    return orbitquant.load(source, **QUICKLY)


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model.placed.folder.path, tmp_path / "model")


def shard_names(tensors):
    return sorted(name for name in tensors if name.startswith(f"{TABLE}.shard_"))


def pop_table(tensors):
    return torch.cat([tensors.pop(name) for name in shard_names(tensors)])


def table_of(folder):
    opened = open_folder(folder)
    return NgramTable(opened.architecture.ngram_tables[0], opened.checkpoint)


def quantized_rows(folder, matrix):
    """Quantizes a matrix as a table, and opens the result."""
    folder.mkdir()
    save_file({"t.weight": matrix}, folder / "source")
    source = open_rows(TensorFiles([folder / "source"]), "t", *matrix.shape)
    save_file(write_rows(source, "t", folder / FILE, lambda rows: None), folder / "seed")
    return open_rows(TensorFiles([folder / FILE, folder / "seed"]), "t", *matrix.shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shard_rows", [None, [0, 1, *[80] * 10, 0, 95]])
def test_a_source_has_one_tensor_or_any_shards(source, tmp_path, dtype, shard_rows):
    whole = pop_table(load_file(source / "model.safetensors")).to(dtype)

    def respell(tensors):
        pop_table(tensors)
        if shard_rows is None:
            tensors[f"{TABLE}.weight"] = whole
        for index, shard in enumerate(whole.split(shard_rows) if shard_rows else ()):
            tensors[f"{TABLE}.shard_{index}.weight"] = shard.clone()

    rows = table_of(edited_copy(source, tmp_path / "model", tensors=respell)).rows
    numbers = np.random.default_rng(0).integers(len(whole), size=3000)
    assert np.array_equal(rows.lookup(numbers), whole.float()[numbers].numpy())
    assert torch.equal(torch.cat(list(rows.pieces())), whole.float())


@pytest.mark.parametrize("is_sharded", [True, False])
def test_an_fp8_table_has_one_scale(source, tmp_path, is_sharded):
    scale = torch.tensor([0.003], dtype=torch.bfloat16)
    codes = (pop_table(load_file(source / "model.safetensors")) / scale).to(torch.float8_e4m3fn)

    def in_fp8(tensors):
        names = shard_names(tensors) if is_sharded else [f"{TABLE}.weight"]
        pop_table(tensors)
        tensors |= {name: part.clone() for name, part in zip(names, codes.chunk(len(names)), strict=True)}
        tensors[f"{TABLE}.weight_scale"] = scale

    def name_the_format(config):
        config["quantization_config"] = dict(quant_method="fp8", weight_block_size=[128, 128])

    fp8 = edited_copy(source, tmp_path / "model", config=name_the_format, tensors=in_fp8)
    assert np.array_equal(table_of(fp8).rows.lookup(np.arange(len(codes))), (codes.float() * scale.float()).numpy())
    unscaled = edited_copy(fp8, tmp_path / "unscaled", tensors=lambda tensors: tensors.pop(f"{TABLE}.weight_scale"))
    with pytest.raises(InputError, match=r"lacks the tensor .*ngram_embedding\.weight_scale"):
        open_folder(unscaled)


def replaced(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name]).contiguous()})


@pytest.mark.parametrize(
    "change, complaint",
    [
        (lambda tensors: tensors.pop(f"{TABLE}.shard_1.weight"), r"lacks the tensor .*shard_1\.weight"),
        (lambda tensors: tensors.pop(f"{TABLE}.shard_3.weight"), r"ends with .*shard_2\.weight after 672 rows"),
        (pop_table, r"lacks the tensor .*ngram_embedding\.weight"),
        (lambda tensors: tensors.update({f"{TABLE}.weight": torch.ones(896, 16)}), "does not explain"),
        (replaced(f"{TABLE}.shard_2.weight", lambda shard: shard[:, 1:]), r"shard_2\.weight is F32 \[224, 15\]"),
        (replaced(f"{TABLE}.shard_2.weight", torch.Tensor.half), r"shard_2\.weight is F16"),
        (lambda tensors: tensors[f"{TABLE}.shard_2.weight"][0, 3].fill_(torch.nan), r"shard_2\.weight .* holds a NaN"),
        (lambda tensors: tensors.pop(f"{HASHES}.layer_multipliers"), "lacks the tensor .*layer_multipliers"),
        (replaced(f"{HASHES}.layer_multipliers", torch.Tensor.float), "layer_multipliers is F32"),
        (replaced(f"{HASHES}.ngram_heads_offsets", lambda offsets: offsets + 100), "ngram_heads_offsets give a hash"),
        (replaced(f"{HASHES}.ngram_heads_offsets", lambda offsets: offsets - 1), "from row -1 on"),
        (replaced(f"{HASHES}.ngram_heads_offsets", torch.zeros_like), "from row 0 on"),
        (replaced(f"{HASHES}.ngram_heads_vocab_sizes", torch.zeros_like), "vocab_sizes and .* give a hash 0 rows"),
    ],
)
def test_a_sources_damaged_tensor_is_named(source, tmp_path, change, complaint):
    with pytest.raises(InputError, match=complaint):
        orbitquant.load(edited_copy(source, tmp_path / "model", tensors=change), **QUICKLY)


def test_each_row_is_rounded_on_its_own_whatever_the_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(ngram_rows, "_PIECE_WEIGHTS", 100)
    matrix = torch.randn(50, 10, generator=torch.Generator().manual_seed(0)) * torch.logspace(-30, 30, 50)[:, None]
    matrix[7] = 0
    rounded = torch.from_numpy(quantized_rows(tmp_path / "table", matrix).lookup(np.arange(50)))
    assert ((rounded - matrix).abs() <= matrix.abs().amax(dim=1, keepdim=True) / 253).all()


def test_any_damage_to_a_record_is_seen(tmp_path):
    generator = torch.Generator().manual_seed(0)
    quantized_rows(tmp_path / "other", torch.randn(3, 10, generator=generator))
    quantized_rows(tmp_path / "own", torch.randn(3, 10, generator=generator))
    size = record_bytes(10)
    own, other = ((tmp_path / name / FILE).read_bytes() for name in ("own", "other"))
    record = int.from_bytes(own[-size:], "little")
    flipped = [(record ^ 1 << bit).to_bytes(size, "little") for bit in range(8 * size)]
    for damaged in [*flipped, bytes(size), own[-2 * size : -size], other[-size:]]:
        (tmp_path / "own" / FILE).write_bytes(own[:-size] + damaged)
        rows = open_rows(TensorFiles([tmp_path / "own" / name for name in (FILE, "seed")]), "t", 3, 10)
        with pytest.raises(InputError, match=r"row 2 of .* does not match its checksum"):
            rows.lookup(np.arange(3))


def test_reading_a_table_keeps_none_of_it_in_the_process(tmp_path):
    rows = quantized_rows(tmp_path / "table", torch.ones(64, 64))
    assert rows.lookup(np.arange(64)).all()
    assert str(tmp_path / "table" / FILE) not in Path("/proc/self/maps").read_text()


def test_rows_beyond_32_bits_are_found(tmp_path):
    count = 2**32 + 3
    entry = dict(dtype="F16", shape=[count, 2], data_offsets=[0, 4 * count])
    header = json.dumps({"t.weight": entry}).encode()
    numbers = np.array([count - 1, 2, 2**31 + 2, 2**30 + 2])
    values = np.arange(1, 9, dtype=np.float16).reshape(4, 2)
    with (tmp_path / "sparse").open("wb") as file:  # It takes a few pages of the disk.
        file.write(len(header).to_bytes(8, "little") + header)
        for number, row in zip(numbers, values, strict=True):
            file.seek(8 + len(header) + 4 * number)
            file.write(row.tobytes())
    assert np.array_equal(open_rows(TensorFiles([tmp_path / "sparse"]), "t", count, 2).lookup(numbers), values)


def cut(path):
    os.truncate(path, 0)


def overwrite(path):
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    os.utime(path, (0, 0))  # The clock of a file system may not have moved yet.


def fail_like_a_disk(path):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.mark.parametrize("mishap, complaint", [(cut, "changed"), (overwrite, "changed"), (fail_like_a_disk, "disk")])
def test_a_mishap_in_the_middle_of_a_lookup_is_refused(tmp_path, monkeypatch, mishap, complaint):
    """A source's rows have no checksums that would show it."""
    path = tmp_path / "source"
    save_file({"t.weight": torch.ones(3, 4)}, path)
    rows = open_rows(TensorFiles([path]), "t", 3, 4)
    assert rows.lookup(np.arange(3)).all()
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda *given: mishap(path) or pread(*given))
    with pytest.raises(InputError, match=f"source .*{complaint}"):
        rows.lookup(np.array([2]))


def test_a_load_leaves_the_table_unread_and_its_damage_is_found_at_the_first_use(folder, monkeypatch, refusal):
    path = folder / FILE
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    assert f"{FILE} is damaged" in refusal("generate", "--model", folder, "--prompt", "Hi")

    path.write_bytes(content[:200] + bytes(len(content) - 200))
    checked = []
    fast_checksum = checksums.fast_checksum
    monkeypatch.setattr(checksums, "fast_checksum", lambda path: checked.append(path.name) or fast_checksum(path))
    message = refusal("generate", "--model", folder, "--prompt", "Hi")
    assert f"{FILE} does not match its checksum. Copy or quantize" in message
    assert checked and FILE not in checked


def test_a_damaged_row_fails_only_what_needs_it_and_verify_finds_it(source, folder, cli):
    table = table_of(folder)
    number = table._row_numbers(np.array([IDS[5:2:-1]]))[0, 0]
    with (folder / FILE).open("r+b") as file:
        file.seek((number - table.spec.rows) * record_bytes(table.rows.columns), os.SEEK_END)
        file.write(b"damage")
    model = orbitquant.load(folder, device="cpu")
    ask = dict(seed=1, max_new_tokens=2)
    expected = model.generate(IDS[:3], **ask).token_ids
    with pytest.raises(InputError, match=f"row {number} of"):
        model.generate(IDS, **ask)
    assert model.generate(IDS[:3], **ask).token_ids == expected
    status, out, _ = cli("verify", "--model", folder, "--against", source)
    assert status == 1 and FILE in out


def test_a_table_that_is_cut_while_its_model_runs_is_refused(folder):
    model = orbitquant.load(folder, device="cpu")
    model.logits(IDS)
    os.truncate(folder / FILE, 0)
    with pytest.raises(InputError, match=f"{FILE} changed while"):
        model.logits(IDS)


def test_a_cached_copy_is_made_again_once_its_damaged_table_is_deleted(source, empty_cache):
    expected = orbitquant.load(source, **QUICKLY).logits(IDS)
    [path] = empty_cache.rglob(FILE)
    assert path.stat().st_mode & 0o077 == 0
    content = path.read_bytes()
    path.write_bytes(content[:200] + bytes(len(content) - 200))
    with pytest.raises(InputError, match="Delete that file"):
        orbitquant.load(source, **QUICKLY).logits(IDS)
    path.unlink()
    with pytest.warns(UserWarning, match="It is made again"):
        assert torch.equal(orbitquant.load(source, **QUICKLY).logits(IDS), expected)


def test_verify_compares_the_rows_and_the_hashes(source, model, tmp_path):
    def change(tensors):
        tensors[f"{TABLE}.shard_1.weight"].neg_()
        tensors[f"{HASHES}.layer_multipliers"][1] += 2

    assert 0 < dict(tensor_errors(model.placed.folder, open_folder(source)))[TABLE] < 0.01
    other = open_folder(edited_copy(source, tmp_path / "other", tensors=change))
    errors = dict(tensor_errors(model.placed.folder, other))
    assert errors[TABLE] > 0.6 and errors[f"{HASHES}.layer_multipliers"] > 0.6


def test_a_prompts_later_chunks_are_read_ahead_and_all_rows_are_asked_for_first(source, model, monkeypatch):
    ids = random_ids(300, seed=1)
    expected = model.logits(ids, prefill=300)
    monkeypatch.setitem(PREFILL_CHUNKS, "cpu", 128)
    chunked = orbitquant.load(source, **QUICKLY)
    [table] = chunked.network.ngram_tables.values()
    stored = table.rows._stored
    events = []

    def noting(event, function):
        return lambda *given: events.append((event, threading.current_thread().name)) or function(*given)

    monkeypatch.setattr(os, "posix_fadvise", noting("ask", os.posix_fadvise))
    monkeypatch.setattr(os, "pread", noting("read", os.pread))
    monkeypatch.setattr(stored, "scattered", noting("chunk", stored.scattered))
    assert torch.equal(chunked.logits(ids, prefill=300), expected)
    assert [thread.startswith("n-grams") for event, thread in events if event == "chunk"] == [False, True, True]
    assert [event for event, _ in events].index("read") > 256


def test_the_table_counts_as_disk_and_not_as_memory(source, folder, hub, monkeypatch, refusal, tmp_path):
    opened = open_folder(folder)
    assert ngram_table_bytes(opened.architecture) == pytest.approx((folder / FILE).stat().st_size, abs=200)
    need = open_served_model(str(folder), "name", LoadOptions(device="cpu"), caps_length=False).memory
    assert need.weight_bytes == sum(path.stat().st_size for path in folder.glob("weights-*"))

    settings = opened.settings | dict(ngram_vocab_size_base=10**9)
    huge = edited_copy(source, tmp_path / "huge", config=lambda config: config.update(settings))
    hub.publish("org/huge", huge)
    assert ngram_table_bytes(describe(settings)) > 96e9
    monkeypatch.setattr(room, "free_bytes", lambda device: 10**9)
    monkeypatch.setattr(disk_space, "disk_of", lambda folder: disk_space.Disk(1, 90 * 10**9))
    assert "96.00 GB for its quantized copy" in refusal("pull", "org/huge", "--device", "cpu")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_may_change_all_but_the_table(source, tmp_path):
    from tests.store.test_adapters import IDS, train

    expected = train(source, tmp_path / "around", target_modules=["key_proj", "input_mix_weight_up", "index_qk_proj"])
    assert relative_error(orbitquant.load(source, adapter=tmp_path / "around", **EXACT).logits(IDS), expected) < 1e-4
    train(source, tmp_path / "on", target_modules=["ngram_embedding", "key_proj"])
    with pytest.raises(InputError, match=r"holds .*ngram_embedding"):
        orbitquant.load(source, adapter=tmp_path / "on", **EXACT)
