"""Each family that sees, against Transformers: its expansions, its pixels and its logits."""

import ast
import json
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

import orbitquant
from orbitquant import InputError
from orbitquant.runtime.engine.teacher_forcing import forced_logits
from orbitquant.runtime.store.sources import open_folder
from tests.backends import relative_error
from tests.tiny_models import with_stable_ties
from tests.vision.prompts import image, processor_of, prompt_of
from tests.vision.tiny_vision import FIRST_IMAGE_TOKEN, SEEING, seeing_folder

EXACT = dict(recipe="none", backend="torch", dtype="fp32", device="cpu")
IMAGES = [image(40, 24, seed=1), image(15, 61, seed=2)]
SIZES = [(1, 1), (3, 3), (16, 16), (17, 16), (33, 7), (9, 200), (130, 97), (97, 130), (640, 16)]


def functions_of(module, *names):
    """Some functions of a module of Transformers', which cannot be imported whole without torchvision."""
    source = Path(find_spec(f"transformers.models.{module}").origin).read_text()
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef) and node.name in names]
    code = "from __future__ import annotations\nimport math, torch\n" + "\n".join(map(ast.unparse, nodes))
    functions = {}
    exec(code, functions)  # noqa: S102 (it is the installed library's)
    return SimpleNamespace(**functions)


class Reference:
    """What Transformers' processor makes of images. Most of its processors cannot be built without torchvision."""

    def __init__(self, folder, name):
        self.model_type = name.partition(",")[0]
        self.family = "qwen3_vl" if name.startswith("qwen") else self.model_type
        self.settings = json.loads((folder / "preprocessor_config.json").read_text())
        self.tokens = SEEING[name].tokens

    def inputs(self, pictures):
        import transformers as library

        if self.family == "gemma4_unified":
            return self._merged_patches(library.Gemma4ImageProcessorPil(**self.settings)(pictures, return_tensors="pt"))
        class_name, keywords = {
            "qwen3_vl": ("Qwen2VL", {}),
            "gemma3": ("Gemma3", {}),
            "gemma4": ("Gemma4", {}),
            "mistral3": ("Pixtral", dict(patch_size=8)),
            "idefics3": ("Idefics3", dict(return_row_col_info=True)),
            "smolvlm": ("SmolVLM", dict(return_row_col_info=True)),
        }[self.family]
        preprocessor = getattr(library, f"{class_name}ImageProcessorPil").from_dict(
            json.loads(json.dumps(self.settings))
        )
        return dict(preprocessor(pictures, return_tensors="pt", **keywords))

    def _merged_patches(self, small):
        names = ("patches_merge", "pad_along_first_dim")
        library = functions_of("gemma4_unified.image_processing_gemma4_unified", *names)
        padded = []
        for index, tokens in enumerate(small["num_soft_tokens_per_image"].tolist()):
            patches, positions = (small[key][index, : 9 * tokens] for key in ("pixel_values", "image_position_ids"))
            padded.append(library.pad_along_first_dim(*library.patches_merge(patches, positions, tokens), 70))
        pixels, positions = map(torch.stack, zip(*padded, strict=True))
        return dict(small, pixel_values=pixels, image_position_ids=positions)

    def text(self, picture):
        package = "pixtral" if self.family == "mistral3" else self.family
        names = ("replace_image_token", "get_image_prompt_string", "_prompt_split_image", "_prompt_single_image")
        replace_image_token = functions_of(f"{package}.processing_{package}", *names).replace_image_token
        placeholder, second, third = self.tokens[:3]
        processor = SimpleNamespace(image_token=placeholder, image_processor=SimpleNamespace(merge_size=2))
        vars(processor).update(boi_token=second, eoi_token=third, image_break_token=second, image_end_token=third)
        vars(processor).update(fake_image_token=second, global_image_tag=third, global_image_token=third)
        vars(processor).update(patch_size=4, spatial_merge_size=2, image_seq_len=4)
        processor.full_image_sequence = f"\n\n{second}{placeholder * 16}{third}\n\n"
        text = replace_image_token(processor, self.inputs([picture]), 0)
        return f"{second}{text}{third}" if self.family == "qwen3_vl" else text  # Its template writes those two.

    @torch.no_grad()
    def logits(self, folder, ids, pictures):
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        with_stable_ties(model)
        inputs = self.inputs(pictures)
        for unused in ("num_crops", "num_soft_tokens_per_image", "rows", "cols"):
            inputs.pop(unused, None)
        ids = torch.tensor([ids])
        is_image = (ids == FIRST_IMAGE_TOKEN).long()
        if self.family == "gemma3":
            inputs["token_type_ids"] = is_image
        elif self.family in ("qwen3_vl", "gemma4", "gemma4_unified"):
            inputs["mm_token_type_ids"] = is_image
        if self.family == "gemma4_unified":
            # Its forward pass makes other masks than its `generate`, whose are also Gemma 4's. Those count.
            embedded = model.get_input_embeddings()(ids)
            masks = model.create_masks_for_generate(model.config, embedded, None, None, None, is_image)
            inputs["attention_mask"] = masks
        return model(input_ids=ids, use_cache=False, **inputs).logits[0]


@pytest.mark.parametrize("name", SEEING)
def test_float32_logits_equal_transformers(tmp_path_factory, name):
    folder = seeing_folder(tmp_path_factory, name)
    model = orbitquant.load(folder, **EXACT)
    ids, spans = prompt_of(model, "<s>Compare ", IMAGES[0], " with ", IMAGES[1], " and tell me more.")
    expected = Reference(folder, name).logits(folder, ids, [each.decode() for each in IMAGES])
    logits = forced_logits(model.scheduler, ids, len(ids) - 10, spans)
    assert max(map(relative_error, logits, expected)) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4", "gemma4_unified", "mistral3", "idefics3", "smolvlm"])
def test_expansions_equal_transformers_for_any_size(tmp_path_factory, name):
    folder = seeing_folder(tmp_path_factory, name)
    processor = processor_of(open_folder(folder))
    reference = Reference(folder, name)
    assert processor.marker == SEEING[name].marker
    for width, height in SIZES:
        picture = image(width, height)
        text, spans = processor.expansion(picture)
        assert text == reference.text(picture.decode()), (width, height)
        assert sum(span.length for span in spans) == text.count(SEEING[name].tokens[0])
        assert [span.first_row for span in spans] == [0, *np.cumsum([span.length for span in spans[:-1]])]


@pytest.mark.parametrize("name", ["qwen3_vl", "mistral3"])
def test_a_shape_that_the_model_cannot_take_is_refused_by_its_place(tmp_path_factory, name):
    with pytest.raises(InputError, match=r"image 7 has 900 by 2 pixels.*Crop or pad"):
        processor_of(open_folder(seeing_folder(tmp_path_factory, name))).expansion(image(900, 2, seed=7))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4, E2B", "gemma4_unified", "mistral3", "idefics3"])
def test_a_quantized_models_tower_stays_close_to_float32(tmp_path_factory, device, name):
    folder = seeing_folder(tmp_path_factory, name)
    exact = orbitquant.load(folder, **EXACT)
    model = orbitquant.load(folder, recipe="w8", calibration="none", device=device)
    ids, spans = prompt_of(model, "<s>See ", IMAGES[0], " and tell me.")
    expected, embeddings = (each.network.tower.embed(spans[0].image, b"").result() for each in (exact, model))
    assert relative_error(embeddings, expected) < 0.05
    expected, logits = (forced_logits(each.scheduler, ids, len(ids) - 3, spans) for each in (exact, model))
    # A random language model magnifies rounding errors, so they are held against the effect of another image.
    _, other_spans = prompt_of(model, "<s>See ", image(*IMAGES[0].size, seed=3), " and tell me.")
    other = forced_logits(exact.scheduler, ids, len(ids), other_spans)
    assert relative_error(logits, expected) < relative_error(other, expected) / 4
