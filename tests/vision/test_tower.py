"""The tower's thread, its results, its memory and its refusals."""

import gc
import json
import multiprocessing
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import torch

import orbitquant
from orbitquant import InputError
from orbitquant.errors import MemoryShortage, NumericalError
from orbitquant.runtime.engine.footprint import Footprint
from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.vision import attention, encoders
from orbitquant.runtime.vision import tower as tower_module
from orbitquant.runtime.vision.image import Image
from tests.engine.tools import drain, submit, tick
from tests.engine.towers import seeing
from tests.tiny_models import edited_copy
from tests.vision.prompts import image, processor_of, prompt_of
from tests.vision.tiny_vision import png, seeing_folder

WAIT_S = 30
PROJECTION = "model.visual.merger.linear_fc2.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing_folder(tmp_path_factory)


def load(folder, **options):
    return orbitquant.load(folder, **dict(calibration="none", device="cpu") | options)


def start(model, picture, partition=b""):
    [span, *_] = processor_of(model.placed.folder).expansion(picture).spans
    return model.network.tower.embed(span.image, partition)


def embed(model, picture, partition=b""):
    return start(model, picture, partition).result(WAIT_S)


def asking_about(model, picture):
    """A job with a picture. Ids may not hold placeholders, so others stand in their places."""
    ids, spans = prompt_of(model, picture, "?")
    return seeing(model, [5] * len(ids), spans)


class Gate:
    """Holds the tower's thread at the start of each image until it is opened, and records the images' places."""

    def __init__(self, monkeypatch):
        self.reached = threading.Event()
        self.opened = threading.Event()
        self.places = []
        decode = Image.decode

        def held_decode(picture):
            self.places.append(picture.place)
            self.reached.set()
            assert self.opened.wait(WAIT_S)
            return decode(picture)

        monkeypatch.setattr(Image, "decode", held_decode)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate(monkeypatch)
    yield gate
    gate.opened.set()


def test_a_result_is_shared_and_kept_within_its_partition_and_a_bound(folder, gate, monkeypatch):
    monkeypatch.setattr(tower_module, "KEPT_RESULT_BYTES", 2 * 3 * 15 * 64 * 4)  # Two results.
    model = load(folder)
    first = start(model, image(seed=1))
    assert start(model, image(seed=1)) is first
    gate.opened.set()
    assert torch.equal(embed(model, image(seed=1), b"other"), first.result())
    for seed in (1, 2, 1):
        embed(model, image(seed=seed))
    assert gate.places == ["image 1", "image 1", "image 2"]
    embed(model, image(seed=1), b"other")
    assert len(gate.places) == 4


def test_others_go_on_meanwhile_and_a_cancelled_requests_image_gives_way(folder, gate):
    model = load(folder)
    jobs = [asking_about(model, image(seed=seed)) for seed in (1, 2, 3)]
    for job in jobs:
        model.scheduler.submit(job)
    neighbour = submit(model, "Hi", max_new_tokens=5, ignore_eos=True)
    tick(model, 20)
    assert neighbour.ended and not any(job.tokens for job in jobs)

    jobs[1].cancelled = True
    tick(model, 1)
    gate.opened.set()
    drain(model)
    assert gate.places == ["image 1", "image 3"]
    assert [len(job.tokens) for job in jobs] == [12, 0, 12]


def test_closing_fails_the_images_and_ends_the_thread(folder, gate):
    model = load(folder)
    tower = model.network.tower
    futures = [start(model, image(seed=seed)) for seed in (1, 2)]
    assert gate.reached.wait(WAIT_S)
    closing = threading.Thread(target=model.close)
    closing.start()
    while tower._encoder:
        closing.join(0.001)
    gate.opened.set()
    closing.join()
    assert all("was closed" in str(future.exception(0)) for future in futures)
    assert not any(thread.name.startswith("tower") for thread in threading.enumerate())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_within_an_image_can_see(folder, gate):
    model = load(folder, threads=2)
    gate.opened.set()
    expected = embed(model, image(seed=1), b"other")
    gate.opened.clear()
    gate.reached.clear()
    in_parent = start(model, image(seed=1))
    assert gate.reached.wait(WAIT_S)

    def in_child():
        gate.opened = threading.Event()
        gate.opened.set()
        assert torch.equal(embed(model, image(seed=1)), expected)

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(WAIT_S)
    child.kill()
    gate.opened.set()
    assert child.exitcode == 0 and torch.equal(in_parent.result(WAIT_S), expected)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_threads_change_no_bit_and_the_callers_torch_stays_as_it_was(tmp_path_factory, monkeypatch, name):
    monkeypatch.setitem(attention._PIECE_QUERIES, "cpu", 50)
    folder = seeing_folder(tmp_path_factory, name)
    expected = embed(load(folder, threads=1), image(64, 56))
    model = load(folder, threads=3)
    random_state = torch.get_rng_state()
    callers_threads = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        assert torch.equal(embed(model, image(64, 56)), expected)
        counts = [torch.get_num_threads()]
        later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
        later.start()
        later.join()
    finally:
        torch.set_num_threads(callers_threads)
    assert counts == [5, 5] and torch.equal(torch.get_rng_state(), random_state)


def test_attention_in_pieces_equals_torchs_whole(monkeypatch):
    monkeypatch.setitem(attention._PIECE_QUERIES, "cpu", 8)
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (torch.randn(2, heads, 21, 16, generator=generator) for heads in (4, 2, 2))
    with attention.attending_with(lambda pieces: [piece() for piece in reversed(pieces)]):
        out, _ = attention._attend(None, queries, keys, values, None, 0.3)
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(out, expected.transpose(1, 2))


@pytest.mark.parametrize(
    "edit, error, words",
    [
        (lambda tensors: tensors.pop(PROJECTION), InputError, "lacks the tensor visual.merger.linear_fc2.weight"),
        (lambda tensors: tensors.update({"model.visual.odd": torch.ones(2)}), InputError, "not explain, visual.odd"),
        (lambda tensors: tensors.update({PROJECTION: torch.ones(3, 5)}), InputError, r"fc2.weight as \[3, 5\], where"),
        (lambda tensors: tensors[PROJECTION][0].fill_(torch.nan), NumericalError, "embeddings of image 0 hold NaN"),
    ],
)
def test_a_faulty_tower_fails_the_request_with_an_image_and_no_other(folder, tmp_path, edit, error, words):
    model = load(edited_copy(folder, tmp_path / "model", tensors=edit), recipe="none")
    with pytest.raises(error, match=words):
        model.scheduler.complete([asking_about(model, image())])
    assert len(model.generate("Hi", max_new_tokens=2, ignore_eos=True).token_ids) == 2


def test_a_failed_load_or_image_leaves_the_next_to_try_again(folder, monkeypatch):
    model = load(folder)
    with monkeypatch.context() as patch:
        patch.setattr(encoders, "TowerTensors", lambda *_: open(folder / "absent"))  # noqa: SIM115 (it fails)
        assert isinstance(start(model, image()).exception(WAIT_S), OSError)
    with pytest.raises(InputError, match="image 4 is cut short"):
        embed(model, Image.of_bytes(png()[:200], "image 4"))
    assert embed(model, image()).shape == (3, 15, 64)


def with_preprocessing(folder, **changes):
    configs = folder.image_configs
    return replace(folder, image_configs=replace(configs, image_processor=configs.image_processor | changes))


def test_a_digest_covers_the_content_the_preprocessing_and_pillow(folder, monkeypatch):
    opened = open_folder(folder)

    def digest(folder, picture):
        return processor_of(folder).expansion(picture).spans[0].digest

    digests = [digest(opened, image()), digest(opened, image(seed=1))]
    assert digest(opened, replace(image(), place="elsewhere")) == digests[0]
    digests.append(digest(with_preprocessing(opened, image_std=[1, 1, 1]), image()))
    monkeypatch.setattr("orbitquant.runtime.support.environment.installed_version", lambda name: "0.1")
    assert len({*digests, digest(opened, image())}) == 4


def test_a_huge_image_is_scaled_down_to_4096_tokens(folder):
    processor = processor_of(with_preprocessing(open_folder(folder), size=dict(shortest_edge=64, longest_edge=1 << 24)))
    [span] = processor.expansion(replace(image(), size=(7000, 7000))).spans
    assert span.grid == (64, 64)


@pytest.mark.parametrize("changes", [dict(size="large"), dict(size=dict(height=3, width=3)), dict(image_mean=[1, 2])])
def test_invalid_preprocessing_is_refused(folder, tmp_path, changes):
    copy = edited_copy(folder, tmp_path / "model")
    path = copy / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=r"its preprocessor_config\.json"):
        embed(load(copy, recipe="none"), image())


def test_a_tokenizer_with_another_placeholder_than_the_configs_is_refused(folder, tmp_path):
    copy = edited_copy(folder, tmp_path / "model", config=lambda settings: settings.update(image_token_id=7))
    with pytest.raises(InputError, match=r"gives images the token 7, but <\|image_pad\|> is 259"):
        processor_of(open_folder(copy)).expansion(image())


def test_a_cpus_plan_has_room_for_the_tower_beside_a_prefill(folder):
    model = load(folder)
    tower_bytes = model.network.tower.working_bytes
    planned = model.scheduler.decoder.cache.footprint
    blind = Footprint.of(model.network.architecture, model.network.backend, torch.int8, quantized=True)
    assert planned.total_bytes(100) - blind.total_bytes(100) == tower_bytes > 0


def test_no_prefill_chunk_begins_while_the_tower_has_its_memory(folder):
    model = load(folder)
    tower = model.network.tower
    decoding = submit(model, "Hi", max_new_tokens=9, ignore_eos=True)
    while not decoding.tokens:
        tick(model, 1)
    borrowed = tower_module.Future()
    tower.borrowed_memory = borrowed
    prefilling = submit(model, "Hello", max_new_tokens=2, ignore_eos=True)
    tick(model, 20)
    assert decoding.ended and not prefilling.tokens
    tower.borrowed_memory = None
    borrowed.set_result(None)
    drain(model)
    assert len(prefilling.tokens) == 2


@pytest.mark.gpu
def test_a_gpu_holds_nothing_between_images_and_a_shortage_fails_only_if_it_lasts(folder, monkeypatch):
    monkeypatch.setattr(tower_module, "_PAUSE_S", 0)
    model = load(folder, device="cuda")
    tower = model.network.tower
    expected = embed(model, image())
    gc.collect()
    allocated = torch.cuda.memory_allocated()
    attend = attention.scaled_dot_product_attention
    borrowed = []

    def attend_after(failures):
        def failing(*arguments, **keywords):
            borrowed.append(tower.borrowed_memory)
            if len(borrowed) <= failures:
                raise torch.OutOfMemoryError
            return attend(*arguments, **keywords)

        borrowed.clear()
        monkeypatch.setattr(attention, "scaled_dot_product_attention", failing)

    attend_after(failures=1000)
    with pytest.raises(MemoryShortage, match="too little free memory for image 0"):
        embed(model, image(), b"other")
    attend_after(failures=2)
    assert torch.equal(embed(model, image(), b"other"), expected)
    assert borrowed[0] is None and borrowed[-1].done() and tower.borrowed_memory is None
    assert torch.cuda.memory_allocated() <= allocated


def test_text_imports_no_image_code_and_reads_no_tower(folder):
    """Transformers itself imports PIL.Image, if that is installed."""
    load(folder).close()
    code = (
        "import re, sys, orbitquant\n"
        "from orbitquant.runtime.store.tower_weights import TowerWeights\n"
        "TowerWeights.read = None\n"
        "orbitquant.load(sys.argv[1], calibration='none', device='cpu').generate('Hi', max_new_tokens=1)\n"
        "print([name for name in sys.modules if re.search(r'ImagePlugin|[.]modeling_qwen|image_processing', name)])"
    )
    run = subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True, check=True)
    assert run.stdout == "[]\n"
