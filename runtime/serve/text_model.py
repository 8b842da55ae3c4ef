"""Loading for the commands that have no use for a song model, or for one without a tokenizer."""

from orbitquant.errors import InputError
from orbitquant.runtime.loading import load_model
from orbitquant.runtime.model import Model
from orbitquant.runtime.options import LoadOptions


def load_text_model(name: str, options: LoadOptions) -> Model:
    return check_writes_text(load_model(name, options))


def check_writes_text(model: Model) -> Model:
    if model.prompter.tokenizer is None:
        raise InputError(f"{model.prepared.name} has no tokenizer, so it cannot write text. Add its tokenizer files.")
    return model
