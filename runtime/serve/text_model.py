"""Loading for the commands that have no use for a song model, or for one without a tokenizer."""

from orbitquant.errors import InputError
from orbitquant.runtime.load import load_model
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.text.model import Model


def load_text_model(name: str, options: LoadOptions) -> Model:
    return check_writes_text(load_model(name, options))


def check_writes_text(model: Model) -> Model:
    if model.prompter.tokenizer is None:
        raise InputError(f"{model.placed.name} has no tokenizer, so it cannot write text. Add its tokenizer files.")
    return model
