"""SmolVLM and Idefics 3: an image is cut into square tiles, and the whole of it follows as one more."""

import math
from typing import Any

import numpy as np
from torch import Tensor, nn

from orbitquant.runtime.vision.family import Family, Inputs, Layout

_BORDER = "<fake_token_around_image>"
# One tile stays in a CPU's caches. A GPU is sent the weights for each pass, and so takes several.
_TILES_IN_A_PASS = {"cpu": 1, "cuda": 6}


class SmolVlm(Family):
    marker = "<image>"
    placeholder = marker
    most_patches = 1024 * max(_TILES_IN_A_PASS.values())

    def make_preprocessor(self) -> Any:
        # SmolVLM's is a copy of this one.
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        return self.configured(Idefics3ImageProcessorPil, return_row_col_info=False)

    @property
    def _tile_side(self) -> int:
        return int(self.preprocessor.max_image_size["longest_edge"])

    def layout(self, width: int, height: int) -> Layout:
        tokens = (self._tile_side // self.config.vision_config.patch_size // self.config.scale_factor) ** 2
        tile = self.placeholder * tokens
        whole = f"{_BORDER}<global-img>{tile}{_BORDER}"
        rows, columns = self._tile_grid(width, height)
        if rows * columns == 1:
            return Layout(whole, [tokens])
        text = ""
        for row in range(1, rows + 1):
            text += "".join(f"{_BORDER}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            text += "\n"
        return Layout(f"{text}\n{whole}", [tokens] * (rows * columns + 1))

    def _tile_grid(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of tiles. The longer side is rounded up to whole tiles first, and the other follows."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        if not self.preprocessor.do_image_splitting:
            return 1, 1
        height, width = get_resize_output_image_size(np.empty((0, height, width)), self.preprocessor.size.longest_edge)
        side = self._tile_side
        along = math.ceil(max(width, height) / side)
        if width >= height:
            return math.ceil(int(along * side / (width / height)) / side), along
        return along, math.ceil(int(along * side * (width / height)) / side)

    def passes(self, image: Any, device_type: str) -> list[Inputs]:
        [tiles] = self.preprocessor(image, do_pad=False, return_tensors="pt").pixel_values
        return [{"pixel_values": batch} for batch in tiles.split(_TILES_IN_A_PASS[device_type])]

    def modules(self) -> dict[str, nn.Module]:
        return {
            "vision_model": self.model_class("VisionTransformer")(self.config.vision_config),
            "connector": self.model_class("Connector")(self.config),
        }

    def embeddings(self, modules: nn.ModuleDict, inputs: Inputs) -> Tensor:
        states = modules["vision_model"](inputs["pixel_values"]).last_hidden_state
        embeddings: Tensor = modules["connector"](states)
        return embeddings.flatten(0, 1)[None]
