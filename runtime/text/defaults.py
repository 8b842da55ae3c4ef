"""What a model's folder says about generating: its end tokens, its stop strings and its sampling settings."""

import warnings
from typing import Any

from orbitquant.errors import InputError
from orbitquant.files import read_json
from orbitquant.kernels.scoring import MAX_END_IDS
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support.checks import check_stop_strings
from orbitquant.runtime.support.options import Sampling

# Transformers' settings that change the output, and that we do not obey. Null and 0 leave any of them off.
_NOT_OBEYED = {
    *("num_beams", "num_beam_groups", "num_return_sequences", "diversity_penalty", "penalty_alpha", "dola_layers"),
    *("typical_p", "top_h", "epsilon_cutoff", "eta_cutoff", "guidance_scale", "token_healing", "watermarking_config"),
    *("min_length", "max_length", "min_new_tokens", "max_new_tokens", "max_time", "exponential_decay_length_penalty"),
    *("presence_penalty", "frequency_penalty", "encoder_repetition_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "force_words_ids", "constraints"),
    *("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids"),
}
# The further values that leave one of those off.
_NEUTRAL_VALUES = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "max_length": 20,  # Transformers' default, which old versions wrote into every config.
}
# What a family's makers recommend, where their configs leave it out. That for gpt-oss is in OpenAI's README.
_RECOMMENDED_SAMPLING = {"gpt_oss": {"temperature": 1.0, "top_p": 1.0}}


class ModelDefaults:
    """The settings of a folder's generation_config.json. Older folders have them in config.json."""

    def __init__(self, folder: ModelFolder) -> None:
        self._path = folder.companions().get("generation_config.json", folder.path / "config.json")
        self._settings = folder.settings if self._path.name == "config.json" else read_json(self._path)
        self._context = folder.architecture.context
        self._recommended = _RECOMMENDED_SAMPLING.get(folder.settings.get("model_type", ""), {})
        try:
            self.stop_strings = check_stop_strings("stop_strings", self._settings.get("stop_strings"))
        except InputError as error:
            raise InputError(f"in {self._path}, {error}") from None
        self.end_ids = self._read_end_ids(folder)

    def sampling(self, given: Sampling) -> Sampling:
        """The given settings, filled up with the model's. A bad one of the model's matters only if it is used."""
        own = {name: self._settings.get(name) for name, _ in Sampling.declarations()}
        for name, value in self._recommended.items():
            if own[name] is None:
                own[name] = value
        if self._settings.get("do_sample") is False:
            own["temperature"] = 0.0
        try:
            return Sampling(**given.sampling_values(own))
        except InputError as error:
            raise InputError(f"in {self._path}, {error} Correct it, or give that setting yourself.") from None

    def warn_of_ignored_settings(self) -> None:
        """Names the settings under which Transformers would generate something else than we do."""
        ignored = [f"{key} = {value!r}"[:60] for key, value in self._settings.items() if self._is_ignored(key, value)]
        if ignored:
            warnings.warn(f"{self._path} has {', '.join(ignored)}, which this runtime does not obey.", stacklevel=1)

    def _is_ignored(self, key: str, value: Any) -> bool:
        if key == "max_length" and isinstance(value, int) and value >= self._context:
            return False
        return key in _NOT_OBEYED and bool(value) and value != _NEUTRAL_VALUES.get(key)

    def _read_end_ids(self, folder: ModelFolder) -> list[int]:
        """Every id of the vocabulary that the generation settings, the config or its text_config name as an end."""
        config_path = folder.path / "config.json"
        text_config = folder.settings.get("text_config") or {}
        if not isinstance(text_config, dict):
            raise InputError(f"in {config_path}, text_config is {text_config!r}; it must be an object. Correct it.")
        end_ids: set[int] = set()
        for path, settings in (
            (self._path, self._settings),
            (config_path, folder.settings),
            (config_path, text_config),
        ):
            given = settings.get("eos_token_id")
            if given is None:
                continue
            listed = given if isinstance(given, list) else [given]
            if any(type(token) is not int for token in listed) or len(end_ids.union(listed)) > MAX_END_IDS:
                raise InputError(
                    f"in {path}, eos_token_id is {given!r}; it must be a whole number, or a list of up to "
                    f"{MAX_END_IDS}. Correct it."
                )
            end_ids.update(listed)
        return sorted(token for token in end_ids if 0 <= token < folder.architecture.vocabulary)
