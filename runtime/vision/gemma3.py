"""Gemma 3: every image is scaled to one square, which SigLIP reads."""

from typing import Any

from torch import Tensor, nn

from orbitquant.runtime.vision.family import Family, Inputs, Layout


class Gemma3(Family):
    marker = "<start_of_image>"
    placeholder = "<image_soft_token>"
    most_patches = 4096
    unused_tensors = rf"{Family.unused_tensors}|vision_tower\.head\..*"

    def make_preprocessor(self) -> Any:
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

        side = self.config.vision_config.image_size
        # Transformers' processor also adds no crops unless its caller asks for them.
        return self.configured(Gemma3ImageProcessorPil, size={"height": side, "width": side}, do_pan_and_scan=False)

    def layout(self, width: int, height: int) -> Layout:
        tokens = self.config.mm_tokens_per_image
        return Layout(f"\n\n{self.marker}{self.placeholder * tokens}<end_of_image>\n\n", [tokens])

    def passes(self, image: Any, device_type: str) -> list[Inputs]:
        return [{"pixel_values": self.preprocessor(image, return_tensors="pt").pixel_values}]

    def modules(self) -> dict[str, nn.Module]:
        from transformers.models.siglip.modeling_siglip import SiglipVisionModel

        self.config.vision_config.vision_use_head = False  # The projector reads the states before it.
        return {
            "vision_tower": SiglipVisionModel(self.config.vision_config),
            "multi_modal_projector": self.model_class("MultiModalProjector")(self.config),
        }

    def embeddings(self, modules: nn.ModuleDict, inputs: Inputs) -> Tensor:
        states = modules["vision_tower"](inputs["pixel_values"]).last_hidden_state
        embeddings: Tensor = modules["multi_modal_projector"](states)
        return embeddings
