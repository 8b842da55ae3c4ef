"""Mistral 3: Pixtral reads an image at its own size, and a token of text ends each row of embeddings."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from orbitquant.runtime.families.config import refuse
from orbitquant.runtime.vision.family import Family, Inputs, Layout


class Mistral3(Family):
    marker = "[IMG]"
    placeholder = marker
    most_patches = 110 * 110

    def __init__(self, settings: dict[str, Any], preprocessing: dict[str, Any]) -> None:
        super().__init__(settings | {"model_type": "mistral3"}, preprocessing)  # It may have its text model's.

    @property
    def _token_side(self) -> int:
        return int(self.config.vision_config.patch_size * self.config.spatial_merge_size)

    def make_preprocessor(self) -> Any:
        from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil

        return self.configured(PixtralImageProcessorPil, patch_size=self._token_side, do_center_crop=False)

    def layout(self, width: int, height: int) -> Layout:
        from transformers.image_utils import ChannelDimension
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        size = self.preprocessor.size
        bounds = size.longest_edge or (size.height, size.width)
        outline = np.empty((0, height, width))
        new_height, new_width = get_resize_output_image_size(outline, bounds, self._token_side, ChannelDimension.FIRST)
        rows = new_height // self._token_side
        columns = new_width // self._token_side
        if not rows or not columns:
            raise ValueError("its shorter side would shrink to nothing")
        text = "[IMG_BREAK]".join([self.placeholder * columns] * rows) + "[IMG_END]"
        return Layout(text, [columns] * rows)

    def passes(self, image: Any, device_type: str) -> list[Inputs]:
        return [{"pixel_values": self.preprocessor(image, return_tensors="pt").pixel_values}]

    def modules(self) -> dict[str, nn.Module]:
        from transformers.models.pixtral.modeling_pixtral import PixtralVisionModel

        if self.config.vision_feature_layer != -1:
            refuse("vision_feature_layer", self.config.vision_feature_layer)
        return {
            "vision_tower": PixtralVisionModel(self.config.vision_config),
            "multi_modal_projector": self.model_class("MultiModalProjector")(self.config),
        }

    def embeddings(self, modules: nn.ModuleDict, inputs: Inputs) -> Tensor:
        pixels = inputs["pixel_values"]
        sizes = [pixels.shape[2:]]
        states = modules["vision_tower"](pixels, image_sizes=sizes).last_hidden_state
        embeddings: Tensor = modules["multi_modal_projector"](states[0], sizes)
        return embeddings[None]
