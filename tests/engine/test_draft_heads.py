"""MTP layers and assistants draft what Transformers' would, and change no token."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import settings as examples

import orbitquant
from orbitquant import InputError
from orbitquant.runtime.engine.draft_record import Acceptance, DraftingTimes
from orbitquant.runtime.engine.head_drafter import HeadDraft, likely_ids
from orbitquant.runtime.engine.head_runner import HeadRunner
from orbitquant.runtime.engine.lookup import Lookup
from orbitquant.runtime.engine.options import EngineOptions
from orbitquant.runtime.engine.step_times import StepTimes
from tests.backends import ORACLE, named_backend, relative_error
from tests.draft_heads import assistant_logits, build_assistant, mtp_logits, with_mtp
from tests.engine.test_speculation import LONG, REQUESTS, outcome
from tests.engine.tools import assert_no_page_leaks, drain, submit
from tests.tiny_models import edited_copy, random_ids

MTP_FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen4_moe_text"]
ASSISTED_FAMILIES = ["gemma4_text", "gemma4_text, E2B", "gemma4_unified_text"]
FLOAT32 = dict(recipe="none", backend="torch", dtype="fp32", device="cpu")
# With so few tokens to choose from, a random head's guesses often hold.
FEW_TOKENS = dict(logit_bias={token: 60.0 for token in (70, 71, 72)}, temperature=30.0, top_k=3)


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    """Gives a family's model with a draft head, as its folder and the options that name any assistant."""

    @cache
    def make(family, **changes):
        folder = tiny(family, tokenizer=True)
        target = tmp_path_factory.mktemp("head") / "model"
        if family in MTP_FAMILIES:
            return with_mtp(folder, target), {}
        return folder, dict(draft_model=build_assistant(target, family, **changes))

    return make


@pytest.fixture(scope="module")
def load(files):
    def call(family, **options):
        folder, draft_options = files(family)
        return orbitquant.load(folder, **dict(calibration="none", threads=1) | draft_options | options)

    return call


@pytest.fixture(scope="module")
def loaded_once(load):
    return cache(load)


@pytest.fixture
def only_the_head(monkeypatch, free_rows):
    monkeypatch.setattr(Lookup, "chances", lambda _: [])


@pytest.fixture
def torch_speculates(monkeypatch):
    of = EngineOptions.of
    monkeypatch.setattr(EngineOptions, "of", lambda *given: replace(of(*given), speculation=True))


def guesses_after(model, prompt, new_tokens=1, count=4):
    """Generates some tokens, and has the head guess on. Returns the ids before its guesses, those, and their logits."""
    scheduler = model.scheduler
    job = submit(model, prompt, temperature=0, max_new_tokens=new_tokens + 16, ignore_eos=True)
    scheduler.step_queue.depth = 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(job), "most_draft_tokens", lambda _: min(2, new_tokens - job.drawn - 1))
        scheduler.run_until(lambda: job.drawn >= new_tokens)
    [sequence] = job.sequences
    ids = list(sequence.tokens)
    assert scheduler.decoder.cache.extend(sequence, len(ids) + count)
    runner = HeadRunner(scheduler.decoder, model.network.draft_head)
    guess = runner.prepare(sequence, count, range(runner.logits.shape[1]))
    runner.start(sequence, job.sampler)
    tokens, logits = [], []
    for _ in range(count):
        guess.run()
        tokens.append(int(runner.token))
        logits.append(runner.logits[0].to("cpu", copy=True))
    drain(model)
    return ids, tokens, torch.stack(logits)


@pytest.mark.parametrize("family", MTP_FAMILIES)
@pytest.mark.parametrize("prompt_length, new_tokens", [(1, 1), (140, 9)])
def test_an_mtp_layer_gives_transformers_logits(tiny, tmp_path, torch_speculates, family, prompt_length, new_tokens):
    # An MTP layer's indexer has other blocks than Transformers', so here it has room for all of them.
    folder = tiny(family, tokenizer=True, **(dict(indexer_budget=2048) if family.startswith("qwen4") else {}))
    model = orbitquant.load(with_mtp(folder, tmp_path / "model"), calibration="none", threads=1, **FLOAT32)
    ids, guesses, logits = guesses_after(model, random_ids(prompt_length), new_tokens)
    expected = mtp_logits(folder, ids, guesses[:-1])
    assert (logits - expected).abs().max() < 1e-4
    assert guesses == expected[:, :259].argmax(dim=1).tolist()


@pytest.mark.parametrize("family", ASSISTED_FAMILIES)
@pytest.mark.parametrize("has_clusters", [False, True])
def test_an_assistant_gives_transformers_logits(files, torch_speculates, monkeypatch, family, has_clusters):
    monkeypatch.setattr(
        "orbitquant.runtime.load._draft_options", lambda options: options
    )  # Unquantized, like the model.
    folder, options = files(family, use_ordered_embeddings=has_clusters)
    # The assistant's window then begins on a page that the model's own has left.
    ids, guesses, logits = guesses_after(orbitquant.load(folder, **options, **FLOAT32), random_ids(130), new_tokens=6)
    expected = assistant_logits(folder, options["draft_model"], ids, guesses[:-1])
    is_scored = expected > expected.amin(dim=1, keepdim=True) if has_clusters else torch.ones_like(expected).bool()
    assert is_scored.sum() >= 4 * 80
    assert (logits - expected)[is_scored].abs().max() < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text"])
@pytest.mark.parametrize("name", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernels_guess_as_the_torch_ops_do(load, torch_speculates, float32_sdpa, family, name):
    options = dict(backend=named_backend(name)) if name == "emulator" else dict(device=name)
    models = load(family, kv="int8", **options), load(family, kv="int8", backend=ORACLE)
    (_, guesses, logits), (_, expected_guesses, expected) = (guesses_after(m, random_ids(12), count=2) for m in models)
    assert guesses == expected_guesses and relative_error(logits, expected) < 0.03


def test_an_assistant_reads_balanced_int8_keys_as_it_does_plain_ones(files, tmp_path):
    def unbalance(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("q_norm.weight", "k_norm.weight")):
                tensor *= 8 if "k_norm" in name else 1 / 32

    folder, options = files("gemma4_text")
    folder = edited_copy(folder, tmp_path / "model", tensors=unbalance)
    assistant = edited_copy(options["draft_model"], tmp_path / "assistant", tensors=unbalance)
    int8, bf16 = (
        guesses_after(orbitquant.load(folder, draft_model=assistant, recipe="none", kv=kv), random_ids(20), count=1)
        for kv in ("int8", "bf16")
    )
    assert int8[0] == bf16[0] and relative_error(int8[2], bf16[2]) < 0.1


@pytest.mark.parametrize("family, depth", [("qwen3_5_text", 1), ("qwen4_moe_text", 4), ("gemma4_text, E2B", 4)])
@examples(max_examples=15)
@given(requests=REQUESTS)
def test_a_head_changes_no_token(loaded_once, only_the_head, device, family, depth, requests):
    model, plain = (loaded_once(family, device=device, speculation=speculation) for speculation in (True, False))
    model.scheduler.step_queue.depth = depth
    requests = [(random_ids(length), FEW_TOKENS | settings) for length, settings in requests]
    jobs = [submit(model, prompt, **settings) for prompt, settings in requests]
    drain(model)
    for job, (prompt, settings) in zip(jobs, requests, strict=True):
        assert outcome(job.events[-1]) == outcome(plain.generate(prompt, **settings))
    assert_no_page_leaks(model)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
@pytest.mark.parametrize(
    "settings", [{}, dict(regex="[d-f]{20}x[d-f]{3}"), dict(negative_prompt=[7], cfg_scale=1.5, frequency_penalty=0.5)]
)
def test_a_head_shares_the_noise_and_so_saves_steps(loaded_once, only_the_head, device, family, settings):
    model, plain = (loaded_once(family, device=device, speculation=speculation) for speculation in (True, False))
    result, expected = (each.generate("Hi", **LONG | FEW_TOKENS | settings) for each in (model, plain))
    assert outcome(result) == outcome(expected) and result.steps < expected.steps / 2


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_a_reused_prompt_gives_the_same_guesses(load, only_the_head, empty_cache, family):
    prompt = random_ids(300)
    expected = guesses_after(load(family, device="cpu", prompt_cache=False), prompt, new_tokens=5)
    for _ in ("stores", "reads the disk"):
        with load(family, device="cpu", disk_cache=1) as model:
            first = model.generate(prompt, **LONG)
            ids, guesses, logits = guesses_after(model, prompt, new_tokens=5)
        assert (ids, guesses) == expected[:2] and torch.equal(logits, expected[2])
    assert first.cached_tokens > 280


def test_the_step_is_launched_before_the_host_reads_a_guess(loaded_once, only_the_head, device, monkeypatch):
    model = loaded_once("qwen3_5_text", device=device, speculation=True)
    events = []
    replays, launch, tokens = type(model.scheduler.decoder).replays, HeadDraft.launch, HeadDraft.tokens

    def watched_replays(decoder, shape, record):
        def watched(replay):
            return replace(replay, run=lambda: (replay.run(), events.append("g" if shape.of_draft_head else "s")))

        return list(map(watched, replays(decoder, shape, record)))

    monkeypatch.setattr(type(model.scheduler.decoder), "replays", watched_replays)
    monkeypatch.setattr(HeadDraft, "launch", lambda *given: (events.append("["), launch(*given)))
    monkeypatch.setattr(HeadDraft, "tokens", lambda draft: events.append("r") or tokens(draft))
    monkeypatch.setattr(model.scheduler.step_queue.speculator, "fixed_length", 2)
    model.generate("Hi", seed=1, max_new_tokens=9, ignore_eos=True)
    assert "".join(events).startswith("[ggsr")
    events.clear()
    model.generate("Hi", seed=1, regex="[a-z]{9}")
    assert "".join(events).startswith("[ggsrs")  # The masks are computed between the layers' graph and the draw's.


def test_a_head_that_holds_nan_costs_only_its_drafts(tiny, tmp_path, only_the_head):
    folder = with_mtp(
        tiny("qwen3_5_text", tokenizer=True),
        tmp_path / "nan",
        lambda tensors: tensors["mtp.norm.weight"].fill_(torch.nan),
    )
    result, expected = (
        orbitquant.load(folder, recipe="none", speculation=speculation).generate("Hi", **LONG)
        for speculation in (True, False)
    )
    assert outcome(result) == outcome(expected)


def test_a_drafter_that_is_always_wrong_is_tried_rarely_but_again():
    acceptance = Acceptance()
    tries = []
    for token in range(400):
        tries.append(acceptance.chance > 0.3)
        acceptance.learn([-1] if tries[-1] else [], [token])
    assert 3 < sum(tries) < 16 and any(tries[-100:])


def test_slow_times_do_not_stop_a_drafter_for_good():
    steps = StepTimes()
    steps.record(1, 1.0)
    times = DraftingTimes(steps)
    times.record(30.0)
    assert times.seconds(1) < 1
    times.record(30.0)
    times.record(30.0)
    assert times.seconds(1) == 30
    for _ in range(600):
        steps.record(1, 1.0)
    assert times.seconds(1) < 1


def test_guesses_are_limited_to_the_ids_that_a_reply_uses():
    everything = range(248_000)
    assert likely_ids(everything, []) == everything
    assert likely_ids(everything, [5] * 95 + [247_000] * 3) == range(32768)
    assert likely_ids(everything, [5] * 90 + [120_000] * 8) == range(131072)
    assert likely_ids(everything, [247_000] * 200 + [40_000] * 128) == range(65536)
    assert likely_ids(range(300), [5]) == range(300)


def test_an_assistant_is_refused_alone_and_beside_another_model(files, tiny, refusal):
    _, options = files("gemma4_text")
    assistant = options["draft_model"]
    assert "only drafts" in refusal("generate", "--model", assistant, "--prompt", "Hi")
    for other, cause in (
        (tiny("gemma4_text", hidden_size=96), "64 elements, not 96"),
        (tiny("gemma4_text", vocab_size=336), "320 ids against 336"),
        (tiny("gemma4_text", sliding_window=16), "its layer 0"),
        (tiny("gemma4_unified_text"), "its layer 2"),
        (tiny("llama"), "its layer 0"),
    ):
        with pytest.raises(InputError, match=cause):
            orbitquant.load(other, draft_model=assistant)


@pytest.mark.parametrize("family, drafter", [("qwen3_5_text", "the MTP layer"), ("gemma4_text", "the assistant")])
def test_verify_reports_the_share_of_drafts_that_hold(files, cli, tmp_path, monkeypatch, family, drafter):
    monkeypatch.setattr("orbitquant.runtime.verify.receipt.PROMPT_TOKENS", {"short": 16})
    folder, options = files(family)
    (text := tmp_path / "text.txt").write_text("Some words to go on from.")
    flags = ["--draft-model", options["draft_model"]] if options else []
    _, out, _ = cli("verify", "--model", folder, "--calibration", "none", "--text-file", text, "--json", *flags)
    drafts = json.loads(out)["drafts"]
    assert drafts["drafter"] == drafter and drafts["checked"] > 55 and drafts["share"] < 0.3


def test_only_a_model_that_speculates_loads_its_mtp_layer(load):
    assert load("qwen3_5_text", speculation=False).network.draft_head is None
    model = load("qwen3_5_text", full_head=False)
    assert model.network.draft_head.logits.matrix is model.network.head.coarse.matrix
