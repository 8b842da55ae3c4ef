"""Turns a user's prompt and settings into a Request, with the defaults that the model's folder gives."""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from orbitquant.errors import ContextLengthError, InputError
from orbitquant.kernels.scoring import MAX_END_IDS
from orbitquant.runtime.engine.prefix_index import common_length
from orbitquant.runtime.engine.prompt import EmbeddingSpan
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.layer_specs import AttentionSpec
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.store.loaded_model import checked_ids
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.options import PromptInput, Settings
from orbitquant.runtime.support.structure_checks import read_biases
from orbitquant.runtime.text.chat.chat_format import ChatFormat
from orbitquant.runtime.text.chat.image_marks import ShownImage
from orbitquant.runtime.text.chat.later_chats import later_chats
from orbitquant.runtime.text.constraints.grammar import GrammarCompiler
from orbitquant.runtime.text.defaults import ModelDefaults
from orbitquant.runtime.text.images import ImageReader, has_images, placeholder_of
from orbitquant.runtime.text.replies.interface import Layout
from orbitquant.runtime.text.replies.reply_layout import ReplyLayout
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer
from orbitquant.runtime.vision.image import Image

MOST_CHARACTERS_PER_TOKEN = 128  # Lets a hopeless text be refused without tokenizing it.


def is_chat(prompt: PromptInput) -> bool:
    """Whether a prompt is a list of messages, rather than a text or a list of ids."""
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _is_assistants(message: object) -> bool:
    return isinstance(message, Mapping) and message.get("role") == "assistant"


def _call_ids(messages: Any) -> list[object]:
    """The ids of the tool calls in a chat that has been checked."""
    return [call.get("id") for message in messages for call in message.get("tool_calls") or ()]


def _has_full_attention_only(architecture: Architecture) -> bool:
    """Whether a model's cache keeps every position, so that a prompt can go on from any of them."""
    for layer in architecture.layers:
        if not isinstance(layer.mixer, AttentionSpec) or 0 < layer.mixer.window < architecture.context:
            return False
    return True


def _cache_partition(salt: str | None) -> bytes:
    """The name of the part of the prompt cache that requests with this salt share."""
    if not salt:
        return b""
    return hashlib.sha256(salt.encode()).digest()


class EncodedPrompt(NamedTuple):
    """A prompt's ids, the parts that a reply to it may have, and its images with the places of their embeddings."""

    ids: list[int]
    layout: Layout
    images: Sequence[ShownImage] = ()
    spans: Sequence[EmbeddingSpan] = ()


class CheckedPrompt(NamedTuple):
    """A prompt that has passed all checks, together with its settings."""

    request: Request  # Without its random key, which is only drawn once the request can no longer be refused.
    layout: Layout
    continues_text: bool  # Whether the reply goes on in the middle of a text, where a leading space counts.
    call_ids: Sequence[object] = ()  # Of the chat's earlier tool calls, which a new call's id must not repeat.
    images: Sequence[Image] = ()


class Prompter:
    """Builds requests from a model's tokenizer, end ids and default sampling settings."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self.tokenizer = Tokenizer.find(folder.companions(), placeholder_of(folder))
        self.vocabulary = folder.architecture.vocabulary
        self.defaults = ModelDefaults(folder)
        self._needs_branch_points = not _has_full_attention_only(folder.architecture)

    def end_ids(self, *, chat: bool) -> list[int]:
        """The configs' end ids, and the tokenizer's, since a fine-tune's configs often keep those of its base."""
        ends = self.defaults.end_ids
        if self.tokenizer:
            ends = [self.tokenizer.inner.eos_token_id, *ends]
            if chat:
                ends = self.chat_format.replies.end_ids(ends)
        return [end for end in dict.fromkeys(ends) if end in range(self.vocabulary)]

    @property
    def text_ids(self) -> range:
        """The ids that have a token. The head may be padded with further rows that have none."""
        if self.tokenizer is None:
            return range(self.vocabulary)
        return range(min(self.vocabulary, self.tokenizer.size))

    def require_tokenizer(self) -> Tokenizer:
        """The tokenizer, or an InputError if the model's folder has none."""
        if self.tokenizer is None:
            raise InputError("this model's folder has no tokenizer. Add its tokenizer files, or pass token ids.")
        return self.tokenizer

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.require_tokenizer())

    @cached_property
    def images(self) -> ImageReader:
        return ImageReader(self._folder, self.require_tokenizer())

    def encode(self, prompt: PromptInput, most: int, name: str = "the prompt") -> EncodedPrompt:
        """Checks a text, a chat up to its reply, or a list of ids, for the model to run. It has up to `most` ids."""
        encoded = self._encode(prompt, most, name, Settings())
        for shown in encoded.images:
            self.images.check_whole(shown.image)
        return encoded

    def tokenize(self, prompt: Any, most: int, name: str, settings: Settings) -> EncodedPrompt:
        """The ids of a text or a chat. One that cannot possibly fit in `most` tokens is refused unread.

        No image is decoded.
        """
        tokenizer = self.require_tokenizer()
        chat = None
        layout: Layout = ReplyLayout()
        if not isinstance(prompt, str):
            messages = self.images.read(prompt, most, name)
            chat, layout = self.chat_format.render(messages, settings)
        text = check_text(name, chat.text if chat else prompt)
        # A text of up to twice the limit is still counted, since an agent shortens its history by the excess.
        if len(text) > MOST_CHARACTERS_PER_TOKEN * most or tokenizer.surely_exceeds(text, 2 * most):
            raise ContextLengthError(
                f"{name} has {len(text)} characters, far more than the {most} tokens that max_length leaves room for. "
                "Shorten it, or load the model with a larger max_length.",
                limit=most,
            )
        if chat is None:
            return EncodedPrompt(tokenizer.encode(text), layout)
        ids = tokenizer.encode_chat(chat)
        return EncodedPrompt(ids, layout, chat.images, self.images.spans(ids, chat.images))

    def check(self, prompt: Any, settings: Settings, max_length: int) -> CheckedPrompt:
        """Checks a prompt and its settings, and builds the Request."""
        checked = self.check_without_decoding(prompt, settings, max_length)
        for image in checked.images:
            self.images.check_whole(image, checked.request.partition)
        return checked

    def check_without_decoding(self, prompt: Any, settings: Settings, max_length: int) -> CheckedPrompt:
        """Like `check`, but leaves to the caller by far the slowest part: to check that the images are whole."""
        if settings.stop and self.tokenizer is None:
            raise InputError("stop strings need a tokenizer, and this model's folder has none. Leave them out.")
        if settings.chat_options and not is_chat(prompt):
            raise InputError(f"{settings.chat_options[0]} needs a chat. Give messages, and not a raw prompt.")
        if is_chat(prompt):  # Its images are read here once, since it is tokenized in several versions.
            prompt = self.images.read(prompt, max_length - 1, "the prompt")
        ids, layout, images, spans = self._encode(prompt, max_length - 1, "the prompt", settings)
        negative = self._negative_ids(settings, max_length - 1)
        end_ids = () if settings.ignore_eos else self.end_ids(chat=is_chat(prompt))[:MAX_END_IDS]
        grammar = layout.grammar(settings)
        room = max_length - max(len(ids), len(negative or ()))
        request = Request(
            ids,
            self.defaults.sampling(settings),
            max_tokens=min(settings.max_new_tokens or room, room),
            allowed=self.text_ids,
            end_ids=end_ids,
            negative_prompt=negative,
            cfg_scale=settings.cfg_scale,
            presence_penalty=settings.presence_penalty,
            frequency_penalty=settings.frequency_penalty,
            biases=self._biases(settings),
            constraint=self._compiler.constraint(grammar, layout.begun, end_ids) if grammar else None,
            logprobs=settings.logprobs,
            capture_sampling=settings.capture_sampling,
            partition=_cache_partition(settings.cache_salt),
            spans=spans,
            branch_points=self._branch_points(prompt, ids, settings, max_length),
        )
        continues_text = not is_chat(prompt) or settings.continue_final_message
        call_ids = _call_ids(prompt) if layout.tools else ()
        return CheckedPrompt(request, layout, continues_text, call_ids, [shown.image for shown in images])

    def _encode(self, prompt: PromptInput, most: int, name: str, settings: Settings) -> EncodedPrompt:
        if isinstance(prompt, str) or is_chat(prompt):
            encoded = self.tokenize(prompt, most, name, settings)
            checked_ids(encoded.ids, self.vocabulary, most, name)
        else:
            encoded = EncodedPrompt(checked_ids(prompt, self.vocabulary, most, name), ReplyLayout())
        placeholder_id = self.tokenizer.placeholder_id if self.tokenizer else None
        if placeholder_id is not None and not encoded.spans and placeholder_id in encoded.ids:
            raise InputError(
                f"{name} holds the token {placeholder_id}, which stands for an image, but not that image. "
                "Give messages that hold it, in place of ids or a raw text."
            )
        return encoded

    def _branch_points(self, prompt: Any, ids: list[int], settings: Settings, max_length: int) -> list[int]:
        """The lengths at which the prompts of later chats are likely to part from a chat's ids."""
        if not (self._needs_branch_points and is_chat(prompt)):
            return []
        settings = replace(settings, continue_final_message=False)
        points = []
        for chat in later_chats(prompt):
            with contextlib.suppress(InputError):  # No client can send a chat that is refused.
                later_ids = self.tokenize(chat, max_length, "the prompt", settings).ids
                # The last common token may merge with a real chat's next words.
                points.append(common_length(ids, later_ids) - 1)
        return [point for point in points if point > 0]

    def _negative_ids(self, settings: Settings, most: int) -> list[int] | None:
        """The ids of the negative prompt, or None without guidance."""
        negative: Any = settings.negative_prompt
        if has_images(negative):
            raise InputError("the negative prompt has an image, but may hold only text. Leave the image out.")
        if negative is None or settings.cfg_scale == 1:
            return None
        if is_chat(negative) and not _is_assistants(negative[-1]):  # It has no reply to continue.
            settings = replace(settings, continue_final_message=False)
        return self._encode(negative, most, "the negative prompt", settings).ids

    def _biases(self, settings: Settings) -> dict[int, float]:
        biases = read_biases("logit_bias", settings.logit_bias or {})
        last = max(biases, default=0)
        if last >= self.vocabulary:
            raise InputError(f"logit_bias has the id {last}, but this model's ids end at {self.vocabulary - 1}.")
        return biases

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        end_ids = self.end_ids(chat=True)
        return GrammarCompiler(self.require_tokenizer(), len(self.text_ids), end_ids, self.chat_format.replies.markers)
