"""Reads a request for embeddings and writes its vectors, for the server and for batch lines."""

import base64
from dataclasses import dataclass

from torch import Tensor

from orbitquant.runtime.embed.texts import EmbeddingInput, is_ids
from orbitquant.runtime.support.checks import MAX_COUNT, check_choice
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.fields import FieldError, IgnoredFields, blaming_field, read_integer

EMBEDDINGS_ROUTE = "/v1/embeddings"
EMBEDDING_KEYS = ("input", "dimensions", "encoding_format")
MAX_INPUTS = 2048

# Other servers' fields that change a vector or its form, each with the value that asks for no change.
_UNSUPPORTED = {
    "truncate_prompt_tokens": None,
    "truncate": False,
    "add_special_tokens": True,
    "embed_dtype": "float32",
    "endianness": "native",
    "normalize": None,
    "use_activation": None,
    "prompt_name": None,
    "input_type": None,
}


@dataclass(frozen=True)
class EmbeddingBody:
    """A checked request for embeddings. Only a model can tell whether its inputs and its dimensions fit."""

    inputs: list[EmbeddingInput]
    dimensions: int | None
    encoding_format: str

    def written(self, vectors: Tensor) -> list[list[float]] | list[str]:
        """Each vector as a list of numbers, or as its little-endian float32 bytes in base64."""
        if self.encoding_format == "float":
            return vectors.tolist()
        return [base64.b64encode(row.tobytes()).decode() for row in vectors.numpy().astype("<f4")]


def read_embedding_body(fields: Json, ignored: IgnoredFields) -> EmbeddingBody:
    """Reads the fields of OpenAI's embeddings route. Unknown ones are added to `ignored`."""
    for key, neutral in _UNSUPPORTED.items():
        if fields.get(key, neutral) != neutral:
            raise FieldError(key, f"{key} is not supported: each text is embedded whole and as it is. Leave it out.")
    ignored.add_unknown(fields, (*EMBEDDING_KEYS, *_UNSUPPORTED, "model", "user", "metadata"))
    encoding_format = fields.get("encoding_format", "float")
    with blaming_field("encoding_format"):
        check_choice("encoding_format", encoding_format, ("float", "base64"))
    dimensions = read_integer(fields, "dimensions", 1, MAX_COUNT)
    return EmbeddingBody(_read_inputs(fields.get("input")), dimensions, encoding_format)


def _read_inputs(given: object) -> list[EmbeddingInput]:
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list) or not given:
        raise FieldError("input", "input is missing or empty. Give a string, or a list of strings.")
    if is_ids(given):
        return [given]
    if len(given) > MAX_INPUTS:
        raise FieldError("input", f"input has {len(given)} texts. Send at most {MAX_INPUTS} at once.")
    for index, each in enumerate(given):
        if not (isinstance(each, str) or is_ids(each)):
            raise FieldError("input", f"the input at index {index} must be a string, or a list of token ids.")
    return given
