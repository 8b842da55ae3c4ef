"""The disk cache gives a later run what an earlier one computed, and never anything else."""

import errno
import json
import os
import shutil
import stat
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import orbitquant
from benchmarks import disk_cache as benchmark
from orbitquant.errors import NumericalError
from orbitquant.runtime.engine.disk import quota, writer
from orbitquant.runtime.engine.disk.layout import USAGE_FILE, disk_bytes, prompts_folder
from orbitquant.runtime.engine.disk.writer import finish_writes
from orbitquant.runtime.engine.draft_model import ModelDrafter
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.support.options import Sampling
from tests.engine.tools import assert_no_page_leaks, drain, limit_pages, submit, tick
from tests.engine.towers import RandomTower, picture
from tests.tiny_models import LONGROPE, edited_copy, random_ids

SHORT = dict(seed=1, max_new_tokens=6, ignore_eos=True)
PROMPT = random_ids(400)
MODELS = {
    "llama": ("llama", {}),
    "window": ("gemma4_text", dict(sliding_window=150)),
    "only a window": ("mistral", {}),
    "hybrid": ("qwen3_5_text", {}),
    "indexed": ("qwen4_text", {}),
    "longrope": ("phi3", dict(original_max_position_embeddings=200, rope_parameters=LONGROPE)),
}


@pytest.fixture(autouse=True)
def no_stored_prompts():
    yield
    finish_writes()
    shutil.rmtree(prompts_folder(), ignore_errors=True)


@pytest.fixture(scope="module")
def load(tiny):
    def call(name="llama", **options):
        folder = name
        if name in MODELS:
            family, changes = MODELS[name]
            folder = tiny(family, **changes)
        return orbitquant.load(folder, **dict(calibration="none", device="cpu", threads=1, disk_cache=1) | options)

    return call


@pytest.fixture(scope="module")
def llama(load):
    return load()


def from_disk(model, prompt, **settings):
    """A request's result when only the disk has what came before."""
    finish_writes()
    model.scheduler.clear_cache()
    result = model.generate(prompt, **SHORT | settings)
    finish_writes()
    return result


def files(pattern="*/*/*"):
    return sorted(prompts_folder().glob(pattern))


def stored_bytes():
    return sum(disk_bytes(path.stat().st_size) for path in files())


def page_numbers(paths):
    return sorted(int(path.parent.name.partition("-")[0]) for path in paths)


@pytest.mark.parametrize("name", ["window", "only a window", "hybrid", "indexed"])
def test_a_later_run_reuses_as_much_as_memory_would_and_draws_the_same_tokens(load, device, name):
    with load(name, device=device) as first:
        reply = first.generate(PROMPT, **SHORT).token_ids
    later_prompts = [PROMPT, PROMPT + reply + random_ids(150, 1), PROMPT[:300] + random_ids(20, 2)]
    in_memory = load(name, device=device, disk_cache=0)
    in_memory.generate(PROMPT, **SHORT)
    later = load(name, device=device)
    for prompt in later_prompts:
        expected = in_memory.generate(prompt, logprobs=2, **SHORT)
        result = from_disk(later, prompt, logprobs=2)
        assert (result.cached_tokens, result.logprobs) == (expected.cached_tokens, expected.logprobs)
        assert result.cached_tokens >= 300 or (name in ("hybrid", "indexed") and len(prompt) < len(PROMPT))
    assert_no_page_leaks(later)


@pytest.mark.parametrize("options", [dict(kv="bf16"), dict(backend="torch", dtype="fp32"), dict(profile="memory")])
def test_other_caches_and_profiles_are_restored_too(load, options):
    model = load(**options)
    computed = from_disk(model, PROMPT)
    restored = from_disk(model, PROMPT)
    assert (restored.cached_tokens, restored.token_ids) == (399, computed.token_ids)


def test_nothing_is_written_by_default_or_by_loading_or_scoring(load, llama):
    with load(disk_cache=0) as model:
        model.generate(PROMPT, **SHORT)
    llama.score(PROMPT)
    load().close()
    assert not prompts_folder().exists()


def test_files_are_private_whatever_the_umask(llama):
    before = os.umask(0)
    try:
        from_disk(llama, PROMPT)
    finally:
        os.umask(before)
    paths = [prompts_folder(), *files("**/*")]
    assert {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths} == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_a_prompt_is_on_disk_before_its_reply_ends(load, name):
    killed = load(name)
    job = submit(killed, PROMPT, max_new_tokens=100, ignore_eos=True)
    killed.scheduler.run_until(lambda: job.tokens)
    assert from_disk(load(name), PROMPT).cached_tokens > 390


def test_a_conversation_keeps_one_file_for_each_page(llama):
    history = random_ids(100)
    for turn in range(4):
        history = history + from_disk(llama, history).token_ids + random_ids(10, turn)
    assert page_numbers(files()) == [0, 1]


def test_a_page_carries_nothing_of_the_request_that_had_it_before(llama):
    def file_after(earlier):
        llama.scheduler.clear_cache()
        llama.score(earlier)
        from_disk(llama, [5, 6, 7])
        [path] = files()
        content = path.read_bytes()
        path.unlink()
        return content

    assert file_after(random_ids(128, 1)) == file_after(random_ids(128, 2))


# What a file is keyed by


def test_whatever_changes_the_bits_gets_files_of_its_own(load, llama, tiny, tmp_path, monkeypatch):
    def nudge(tensors):
        tensors["model.layers.0.self_attn.k_proj.weight"][0] += 1

    def loosen(config):
        config["rms_norm_eps"] = 0.1

    name = tiny().name
    changes = [
        dict(recipe="w4a4"),
        dict(recipe="none"),
        dict(kv="bf16"),
        dict(fuse_rms_quant=False),
        dict(backend="torch", kv="int8"),
    ]
    models = [llama, *(load(**change) for change in changes)]
    models.append(load(edited_copy(tiny(), tmp_path / name, tensors=nudge), recipe="none"))
    (tmp_path / "other").mkdir()
    models.append(load(edited_copy(tiny(), tmp_path / "other" / name, config=loosen), recipe="none"))
    assert load(threads=2, max_length=500, graph=False).network.identity == llama.network.identity
    monkeypatch.setattr("orbitquant.runtime.store.identity.code_digest", lambda: "another release")
    models.append(load())
    assert [from_disk(model, PROMPT[:20]).cached_tokens for model in models] == [0] * len(models)


def test_a_fallback_while_running_gets_files_of_its_own(llama, monkeypatch):
    from_disk(llama, PROMPT)
    monkeypatch.setattr(type(llama.network.backend), "fallbacks", ("products run in BF16",))
    assert from_disk(llama, PROMPT).cached_tokens == 0


def test_a_prompt_is_found_only_in_its_partition(llama):
    salts = ["ann", "bob", None, "ann"]
    assert [from_disk(llama, PROMPT, cache_salt=salt).cached_tokens for salt in salts] == [0, 0, 0, 399]


def test_a_span_is_found_only_with_its_content(llama):
    RandomTower(llama)

    def cached_tokens(seed):
        request = Request(PROMPT, Sampling(temperature=0), 2, range(100))
        generation = Generation(replace(request, spans=[picture(seed, start=140, length=200)]))
        finish_writes()
        llama.scheduler.clear_cache()
        llama.scheduler.complete([generation])
        return generation.cached_tokens

    assert [cached_tokens(seed) for seed in (1, 2, 1)] == [0, 140, 399]


def test_keys_of_one_rope_table_do_not_serve_the_other(load):
    model = load("longrope")
    lengths = [150, 400, 160, 400]
    assert [from_disk(model, PROMPT[:length]).cached_tokens for length in lengths] == [0, 0, 150, 399]


def test_a_draft_models_cache_is_kept_apart_and_restored(load, tiny):
    def prefills_in_draft():
        with load(draft_model=tiny(spread=0.1)) as model:
            draft_model = model.scheduler.step_queue.speculator.draft_model
            prefill = draft_model.decoder.prefill
            ends = []
            draft_model.decoder.prefill = lambda sequence, end: ends.append(end) or prefill(sequence, end)
            drafter = ModelDrafter(draft_model, Generation(Request(PROMPT, Sampling(), 2, range(100))))
            list(drafter.catch_up())
            drafter.close()
            return ends

    assert [prefills_in_draft(), prefills_in_draft()] == [[399], []]
    assert from_disk(load(), PROMPT).cached_tokens == 0


# Damage


def flip_a_bit(path, other):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def take_the_others_contents(path, other):
    """The header, whose tokens fit the name, stays."""
    header_bytes = path.read_bytes().index(b"\n", 4)
    others = other.read_bytes()
    path.write_bytes(path.read_bytes()[:header_bytes] + others[others.index(b"\n", 4) :])


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "cut": lambda path, other: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path, other: os.truncate(path, 0),
    "lengthened": lambda path, other: path.write_bytes(path.read_bytes() + b"\0"),
    "swapped": lambda path, other: shutil.copyfile(other, path),
    "mixed": take_the_others_contents,
    "deleted": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_is_a_miss_and_is_written_again(llama, damage):
    expected = from_disk(llama, PROMPT).token_ids
    DAMAGE[damage](*files("*/2-*/*"), *files("*/1-*/*"))
    results = [from_disk(llama, PROMPT) for _ in range(2)]
    assert [(each.cached_tokens, each.token_ids) for each in results] == [(256, expected), (399, expected)]
    assert_no_page_leaks(llama)


def test_another_partitions_page_with_the_same_tokens_cannot_stand_in(llama):
    from_disk(llama, PROMPT[:130], cache_salt="ann")
    [anns] = files("*/0-*/*")
    from_disk(llama, PROMPT[:130], cache_salt="bob")
    [bobs] = set(files("*/0-*/*")) - {anns}
    shutil.copyfile(anns, bobs)
    assert from_disk(llama, PROMPT[:130], cache_salt="bob").cached_tokens == 0


@pytest.mark.parametrize("name", ["window", "hybrid"])
def test_damage_to_any_file_changes_no_token(load, name):
    model = load(name)
    expected = from_disk(model, PROMPT)
    cached = set()
    for path in files():
        if path.exists():
            flip_a_bit(path, None)
            result = from_disk(model, PROMPT)
            assert result.token_ids == expected.token_ids
            cached.add(result.cached_tokens)
    assert min(cached) == 0 and max(cached) > 390
    assert_no_page_leaks(model)


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_a_request_that_ends_in_nan_leaves_no_file(load, name):
    model = load(name)
    model.network.embedding.table.scales[300] = torch.nan
    prompt = [token % 300 for token in random_ids(700)]
    job = submit(model, [*prompt, 300], **SHORT)
    model.scheduler.run_until(lambda: job.sequences and job.sequences[0].length)
    finish_writes()
    assert files()
    drain(model)
    model.close()
    assert isinstance(job.error, NumericalError) and not files()


@pytest.mark.parametrize("kv", ["int8", "bf16"])
def test_nan_is_not_stored_even_if_the_request_never_gets_to_its_logits(load, kv):
    model = load(kv=kv)
    model.network.embedding.table.scales[300] = torch.nan
    prompt = [token % 300 for token in random_ids(700)]
    prompt[200] = 300
    job = submit(model, prompt, **SHORT)
    model.scheduler.run_until(lambda: job.sequences and job.sequences[0].length)
    model.close()
    assert page_numbers(files()) == [0]


# The limit


@pytest.fixture(scope="module")
def page_gb(llama):
    """What one page's file counts for."""
    return disk_bytes(llama.scheduler.decoder.cache.pools[0].page_bytes + 500) / 1e9


def test_the_least_recently_used_prompt_loses_its_end_first(load, page_gb):
    model = load(disk_cache=19 * page_gb)
    first, second, third = (random_ids(800, seed) for seed in (1, 2, 3))
    for prompt in (first, second, first, third):
        from_disk(model, prompt)
        assert stored_bytes() <= 19 * page_gb * 1e9
    roomy = load()
    assert [from_disk(roomy, prompt).cached_tokens for prompt in (first, third)] == [799, 799]
    assert from_disk(roomy, second).cached_tokens in (256, 384)


def test_a_prompt_beyond_the_limit_keeps_its_opening(load, page_gb):
    model = load(disk_cache=2.5 * page_gb)
    assert [from_disk(model, PROMPT).cached_tokens for _ in range(3)] == [0, 256, 256]
    assert page_numbers(files()) == [0, 1]


@pytest.mark.parametrize("usage", [b"", bytes(12), b"nonsense" * 9])
def test_the_limit_holds_over_all_models_even_if_the_count_is_damaged(load, llama, page_gb, usage):
    from_disk(llama, random_ids(900))
    (prompts_folder() / USAGE_FILE).write_bytes(usage)
    own_file = prompts_folder() / "notes.txt"
    own_file.write_text("mine")
    other = load(recipe="w4a4", disk_cache=5 * page_gb)
    from_disk(other, PROMPT)
    assert stored_bytes() <= 5 * page_gb * 1e9 and own_file.exists()
    assert from_disk(other, PROMPT).cached_tokens == 399


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_limit_holds_over_processes_that_write_at_once(load, page_gb):
    model = load(disk_cache=6 * page_gb)
    from_disk(model, PROMPT)
    child = os.fork()
    try:
        for seed in range(5):
            model.generate(random_ids(400, 10 * bool(child) + seed + 1), **SHORT)
        model.close()
    except BaseException:
        if not child:
            os._exit(1)
        raise
    if not child:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert 0 < stored_bytes() <= 6 * page_gb * 1e9


# A disk that refuses, or is slow


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_fails_no_request_and_warns_once(llama, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(writer.shared_writer(), "_has_warned", False)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refuse)
        with pytest.warns(UserWarning, match=os.strerror(code)) as warned:
            results = [from_disk(llama, PROMPT) for _ in range(2)]
    assert len(warned) == 1 and [path.name for path in files("**/*") if path.is_file()] == [USAGE_FILE]
    results += [from_disk(llama, PROMPT) for _ in range(2)]
    assert [result.cached_tokens for result in results] == [0, 0, 0, 399]


def test_a_slow_disk_holds_up_no_request_and_takes_bounded_memory(load, monkeypatch):
    disk_answers = threading.Event()
    monkeypatch.setattr(quota, "_wait_for_lock", lambda _: disk_answers.wait(30))
    monkeypatch.setattr(writer, "_MOST_QUEUED_BYTES", 1)
    model = load()
    try:
        model.generate(PROMPT, **SHORT)
        page_bytes = model.scheduler.decoder.cache.pools[0].page_bytes
        assert writer.shared_writer()._queued_bytes == disk_bytes(page_bytes) and not files()
    finally:
        disk_answers.set()
    model.close()
    assert page_numbers(files()) == [0, 1, 2, 3]


def test_a_restore_runs_a_page_at_a_time_and_can_be_cancelled(load):
    model = load("window")
    expected = from_disk(model, PROMPT)
    model.scheduler.clear_cache()
    restoring = submit(model, PROMPT, **SHORT)
    tick(model, 2)
    assert restoring.sequences[0].length == 256
    restoring.cancelled = True
    drain(model)
    assert_no_page_leaks(model)
    result = model.generate(PROMPT, **SHORT)
    assert (result.cached_tokens, result.token_ids) == (399, expected.token_ids)


def test_a_restore_waits_for_pages(load, monkeypatch):
    model = load()
    prompts = [random_ids(400, seed) for seed in (1, 2)]
    expected = [from_disk(model, prompt).token_ids for prompt in prompts]
    limit_pages(model, monkeypatch, 5)
    results = model.generate_many(prompts, **SHORT)
    assert [(each.cached_tokens, each.token_ids) for each in results] == [(399, tokens) for tokens in expected]
    assert_no_page_leaks(model)


# The commands and the benchmark


def test_stored_prompts_are_shown_and_deleted_by_model_or_all_at_once(load, llama, cli, refusal, tiny):
    def shown():
        return {each["model"]: each["files"] for each in json.loads(cli("cache", "--json")[1])["models"]}

    assert "holds no prompts" in cli("cache")[2]
    other = tiny("mistral")
    from_disk(llama, PROMPT)
    from_disk(load(other), PROMPT[:10])
    assert shown() == {tiny().name: 4, other.name: 1}
    assert other.name in cli("cache")[1]
    assert "`orbitquant cache` shows them" in cli("list")[2]

    assert "Add --clear" in refusal("cache", other)
    assert "no prompts are stored for absent" in refusal("cache", "--clear", "absent")
    assert cli("cache", "--clear", other)[0] == 0
    assert shown() == {tiny().name: 4}
    assert cli("cache", "--clear")[0] == 0
    assert not files()
    assert [from_disk(llama, PROMPT).cached_tokens for _ in range(2)] == [0, 399]


def test_removing_a_model_deletes_its_prompts(load, cli, tiny):
    folder = tiny(spread=0.15)
    from_disk(load(folder), PROMPT)
    assert files() and cli("rm", folder)[0] == 0 and not files()


def test_the_benchmark_restores_its_prompt_and_leaves_the_users_prompts_alone(tmp_path):
    report = tmp_path / "report.json"
    flags = ["--model", "tiny", "--long", 200, "--new", 2, "--folder", tmp_path, "--json", report]
    benchmark.main(list(map(str, flags)))
    rows = json.loads(report.read_text())["tables"]["A long prompt"]
    assert [(row["cached"], row["same tokens"]) for row in rows] == [(0, True), (0, True), (199, True), (199, True)]
    assert not files()
