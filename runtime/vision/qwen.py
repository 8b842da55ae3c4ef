"""Qwen3-VL, Qwen3.5 and Qwen4: an image keeps its size, and each token stands for a square of patches."""

from typing import Any

import torch
from torch import Tensor, nn

from orbitquant.runtime.vision.family import Family, Inputs, Layout

_START = "<|vision_start|>"
_END = "<|vision_end|>"


class Qwen(Family):
    placeholder = "<|image_pad|>"
    marker = _START + placeholder + _END
    # That is 4096 tokens, or 4.2 megapixels. A larger image is scaled down. The published configs allow four times as
    # many, for which attention takes sixteen times as long.
    most_patches = 16_384

    def make_preprocessor(self) -> Any:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        vision = self.config.vision_config
        preprocessor = self.configured(
            Qwen2VLImageProcessorPil,
            patch_size=vision.patch_size,
            temporal_patch_size=vision.temporal_patch_size,
            merge_size=vision.spatial_merge_size,
        )
        size = preprocessor.size
        size.longest_edge = min(size.longest_edge, self.most_patches * vision.patch_size**2)  # Both "edges" are areas.
        size.shortest_edge = min(size.shortest_edge, size.longest_edge)
        return preprocessor

    def layout(self, width: int, height: int) -> Layout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        size = self.preprocessor.size
        token_side = self.preprocessor.patch_size * self.preprocessor.merge_size
        new_height, new_width = smart_resize(height, width, token_side, size.shortest_edge, size.longest_edge)
        rows = new_height // token_side
        columns = new_width // token_side
        return Layout(_START + self.placeholder * (rows * columns) + _END, [rows * columns], (rows, columns))

    def passes(self, image: Any, device_type: str) -> list[Inputs]:
        return [dict(self.preprocessor(image, return_tensors="pt"))]

    def modules(self) -> dict[str, nn.Module]:
        return {"visual": self.model_class("VisionModel")(self.config.vision_config)}

    def embeddings(self, modules: nn.ModuleDict, inputs: Inputs) -> Tensor:
        output = modules["visual"](inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())])
