"""The server's sampling flags, as defaults that give way to whatever a body asks for."""

from dataclasses import replace

from orbitquant.runtime.serve.served_model import ServedModel
from orbitquant.runtime.support.options import Settings


class RequestDefaults:
    """Applies the flags to requests. A default must never be the cause of a refusal."""

    def __init__(self, flags: Settings) -> None:
        self._answer_format = {name: getattr(flags, name) for name in flags.answer_formats}
        self._sampling = replace(flags, json_schema=None, regex=None, grammar=None)

    def for_model(self, model: ServedModel) -> Settings:
        """The settings that a body starts from. A model that cannot think is not asked to."""
        if self._sampling.think and not _can_think(model):
            return replace(self._sampling, think=None)
        return self._sampling

    def with_answer_format(self, settings: Settings) -> Settings:
        """Adds the flags' schema, regex or grammar to a body's settings, unless those have one or have tools."""
        if not self._answer_format or settings.answer_formats or settings.tools:
            return settings
        return replace(settings, **self._answer_format)


def _can_think(model: ServedModel) -> bool:
    if model.prompter is None or not model.prompter.require_tokenizer().has_template:
        return False
    return model.prompter.chat_format.replies.thinks
