"""What a model's folder says about generating: its end tokens, its stop strings and its sampling settings."""

import warnings
from typing import Any

from orbitquant.errors import InputError
from orbitquant.files import read_json
from orbitquant.kernels.scoring import MAX_END_IDS
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support.checks import check_stop_strings
from orbitquant.runtime.support.options import Sampling

_OBEYED = ("do_sample", "eos_token_id", "stop_strings", *(name for name, _ in Sampling.declarations()))
# Transformers' other settings that change the output, each with the value that leaves it off, besides null and 0.
_NOT_OBEYED = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "max_new_tokens", "max_time", "no_repeat_ngram_size")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "force_words_ids")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids", "constraints", "top_h")),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers", "diversity_penalty")),
    **dict.fromkeys(("exponential_decay_length_penalty", "encoder_no_repeat_ngram_size", "token_healing")),
    **dict.fromkeys(("watermarking_config", "presence_penalty", "frequency_penalty")),
    "num_return_sequences": 1,
    "max_length": 20,  # Transformers' default, which old versions wrote into every config.
}


class ModelDefaults:
    def __init__(self, folder: ModelFolder) -> None:
        # Older folders have these settings in config.json.
        self._path = folder.companions().get("generation_config.json", folder.path / "config.json")
        self._settings = read_json(self._path) if self._path.name != "config.json" else folder.settings
        self._context = folder.architecture.context
        stops = self._settings.get("stop_strings")
        try:
            self.stop_strings = check_stop_strings("stop_strings", stops)
        except InputError as error:
            raise InputError(f"in {self._path}, {error}") from None

        config, text_config = folder.path / "config.json", folder.settings.get("text_config") or {}
        if not isinstance(text_config, dict):
            raise InputError(f"in {config}, text_config is {text_config!r}; it must be an object. Correct it.")
        ends: set[int] = set()
        for path, settings in ((self._path, self._settings), (config, folder.settings), (config, text_config)):
            given = settings.get("eos_token_id")
            listed = given if isinstance(given, list) else [] if given is None else [given]
            if any(type(end) is not int for end in listed) or len(ends := ends | set(listed)) > MAX_END_IDS:
                raise InputError(
                    f"in {path}, eos_token_id is {given!r}; it must be a whole number, or a list of up to "
                    f"{MAX_END_IDS}. Correct it."
                )
        self.end_ids = sorted(end for end in ends if 0 <= end < folder.architecture.vocabulary)

    def sampling(self, given: Sampling) -> Sampling:
        """The given settings, filled up with the model's. A bad one of the model's matters only if it is used."""
        own = {name: self._settings.get(name) for name, _ in Sampling.declarations()}
        if self._settings.get("do_sample") is False:
            own["temperature"] = 0.0
        try:
            return Sampling(**given.sampling_values(own))
        except InputError as error:
            raise InputError(f"in {self._path}, {error} Correct it, or give that setting yourself.") from None

    def warn_of_ignored_settings(self) -> None:
        ignored = [
            f"{key} = {value!r}"[:60]
            for key, value in self._settings.items()
            if key in _NOT_OBEYED and key not in _OBEYED and self._has_effect(key, value)
        ]
        if ignored:
            warnings.warn(f"{self._path} has {', '.join(ignored)}, which this runtime does not obey.", stacklevel=1)

    def _has_effect(self, key: str, value: Any) -> bool:
        beyond_the_context = key == "max_length" and isinstance(value, int) and value >= self._context
        return bool(value) and value != _NOT_OBEYED[key] and not beyond_the_context
