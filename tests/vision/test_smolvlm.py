"""The benchmark on a tiny SmolVLM, and a real one from the hub."""

import json

import pytest
import torch
from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

from benchmarks import images
from orbitquant.runtime.load import load_text_folder
from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.support.options import LoadOptions
from tests.vision.tiny_vision import seeing_folder


def test_the_benchmark_reports_times_and_divergences(tmp_path_factory, tmp_path):
    flags = ["--model", seeing_folder(tmp_path_factory, "smolvlm"), "--calibration", "none", "--device", "cpu"]
    flags += ["--across", 2, "--runs", 1, "--tokens", 2, "--json", tmp_path / "report.json"]
    images.main(list(map(str, flags)))
    tables = json.loads((tmp_path / "report.json").read_text())["tables"]
    assert len(tables["First token"]) == 3
    assert all(ratio > 0 for ratio in tables["Ratios"][0].values())
    assert [row["mean KL"] > 0 for row in tables["Divergence from the source"]] == [True] * 4


@pytest.mark.hub
def test_a_real_smolvlm_describes_a_picture_as_its_source_does():
    folder = images.with_tiles(open_folder("HuggingFaceTB/SmolVLM-256M-Instruct"), across=1)
    model = load_text_folder(folder, LoadOptions(device="cpu", recipe="w8", calibration="none"), 0, None)
    picture = images.drawn_pictures()[0]
    messages = images.chat(picture, images.DESCRIBE)

    preprocessor = Idefics3ImageProcessorPil(**folder.image_configs.image_processor)
    processor = Idefics3Processor(preprocessor, AutoTokenizer.from_pretrained(folder.path), image_seq_len=64)
    text = f"<|im_start|>User:<image>{images.DESCRIBE}<end_of_utterance>\nAssistant:"
    assert model.tokenize(messages) == processor(text=text, images=[picture])["input_ids"][0]

    source = images.Source(folder, torch.device("cpu"), torch.float32)
    reply, divergences = images.reply_divergences(model, source, picture, tokens=40)
    assert "house" in reply and divergences.mean() < 0.02
