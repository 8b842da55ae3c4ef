"""Gemma 4: an image keeps its proportions, and is scaled to a budget of tokens."""

from typing import Any

from torch import Tensor, nn

from orbitquant.runtime.engine.sizes import LONGEST_TWO_WAY_SPAN
from orbitquant.runtime.vision.family import Family, Inputs, Layout


class Gemma4(Family):
    marker = "<|image|>"
    placeholder = marker
    most_patches = 9 * LONGEST_TWO_WAY_SPAN

    def make_preprocessor(self) -> Any:
        vision = self.config.vision_config
        return self._preprocessor_for(vision.patch_size, vision.pooling_kernel_size)

    def _preprocessor_for(self, patch_size: int, pooling: int) -> Any:
        """An image processor that makes one token for each square of `pooling` by `pooling` patches."""
        from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

        return self.configured(Gemma4ImageProcessorPil, patch_size=patch_size, pooling_kernel_size=pooling)

    def layout(self, width: int, height: int) -> Layout:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch_size = self.preprocessor.patch_size
        pooling = self.preprocessor.pooling_kernel_size
        patches = self.preprocessor.max_soft_tokens * pooling**2
        new_height, new_width = get_aspect_ratio_preserving_size(height, width, patch_size, patches, pooling)
        tokens = new_height * new_width // (patch_size * pooling) ** 2
        return Layout(f"<|image>{self.placeholder * tokens}<image|>", [tokens])

    def passes(self, image: Any, device_type: str) -> list[Inputs]:
        padded = self.preprocessor(image, return_tensors="pt")
        # Padding serves only batches of images. Without it, attention needs no mask.
        is_real = padded.image_position_ids[0, :, 0] >= 0
        return [{name: padded[name][:, is_real] for name in ("pixel_values", "image_position_ids")}]

    def modules(self) -> dict[str, nn.Module]:
        vision = self.config.vision_config
        return {
            "vision_tower": self.model_class("VisionModel")(vision),
            "embed_vision": self.model_class("MultimodalEmbedder")(vision, self.config.text_config),
        }

    def embeddings(self, modules: nn.ModuleDict, inputs: Inputs) -> Tensor:
        states = modules["vision_tower"](inputs["pixel_values"], inputs["image_position_ids"]).last_hidden_state
        embeddings: Tensor = modules["embed_vision"](states)
        return embeddings[None]


class Gemma4Unified(Gemma4):
    """It has no encoder. The pixels of each token's square are projected straight into the language model."""

    most_patches = LONGEST_TWO_WAY_SPAN

    def make_preprocessor(self) -> Any:
        # Transformers' own needs torchvision. It scales an image as Gemma 4's does, and then joins each token's patches
        # into one, row of pixels by row. Cutting patches of that size in the first place gives the same.
        return self._preprocessor_for(self.config.vision_config.model_patch_size, pooling=1)

    def modules(self) -> dict[str, nn.Module]:
        return {"embed_vision": self.model_class("VisionEmbedder")(self.config.vision_config, self.config.text_config)}

    def embeddings(self, modules: nn.ModuleDict, inputs: Inputs) -> Tensor:
        output = modules["embed_vision"](inputs["pixel_values"], inputs["image_position_ids"], return_dict=True)
        embeddings: Tensor = output.pooler_output
        return embeddings
