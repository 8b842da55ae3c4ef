"""Recognizes a model that speaks harmony, and lays out its replies."""

import re
from collections.abc import Sequence
from dataclasses import replace

from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.chat.template_probes import QUESTION, try_to_render
from orbitquant.runtime.text.harmony.layout import HarmonyLayout
from orbitquant.runtime.text.harmony.markup import (
    ANALYSIS,
    CALL,
    CHANNEL,
    END,
    FINAL,
    MESSAGE,
    RETURN,
    SPECIAL_TOKENS,
    START,
)
from orbitquant.runtime.text.harmony.parser import STAND_INS
from orbitquant.runtime.text.replies.interface import ChatText, Layout, ReplyFormat, callable_tools
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer

_REPLY_START = f"{START}assistant"
_OPENED_CHANNEL = re.compile(f"{re.escape(CHANNEL)}({ANALYSIS}|{FINAL}){re.escape(MESSAGE)}")
_HEADER_TOKENS = 32  # A prompt's last header lies within this many of its last tokens.


def speaks_harmony(tokenizer: Tokenizer) -> bool:
    """Whether a tokenizer has harmony's special tokens, and its template writes a user's message with them."""
    if not set(SPECIAL_TOKENS).issubset(tokenizer.special_tokens.values()):
        return False
    return f"{START}user{MESSAGE}{QUESTION['content']}{END}" in try_to_render(tokenizer, [QUESTION])


class HarmonyFormat(ReplyFormat):
    """The format of a reply that is a run of harmony's messages."""

    efforts = ("low", "medium", "high")  # The template prints any word, but the model has learnt only these.

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids = {text: token for token, text in tokenizer.special_tokens.items() if text in SPECIAL_TOKENS}

    @property
    def thinks(self) -> bool:
        return True

    @property
    def markers(self) -> dict[int, str]:
        """There are none. The grammar names each by its id, so that a text or an argument may spell one."""
        return {}

    def end_ids(self, configured: Sequence[int]) -> list[int]:
        """The first configs of gpt-oss lack CALL. END only closes a message, whatever a config says."""
        others = [token for token in configured if token != self._ids[END]]
        return [self._ids[RETURN], self._ids[CALL], *others]

    def layout(self, chat: ChatText, content: str, enable_thinking: object, settings: Settings) -> tuple[str, Layout]:
        tools, requires_call = callable_tools(settings)
        may_think = enable_thinking is not False
        text = chat.text
        if not may_think and text.endswith(_REPLY_START):
            # The template has no switch. So the prompt opens the answer, or where a call may come, ends the thinking.
            text += f"{CHANNEL}{ANALYSIS}{MESSAGE}{END}{_REPLY_START}" if tools else f"{CHANNEL}{FINAL}{MESSAGE}"
        layout = replace(
            self._layout_after(text),
            begun=content,
            has_format=bool(settings.answer_formats),
            tools=tools,
            requires_call=requires_call,
            may_think=may_think,
        )
        return text, layout

    def plain_layout(self, prompt: Sequence[int]) -> Layout:
        ending = b"".join(self._tokenizer.token_bytes(prompt[-_HEADER_TOKENS:]))
        return self._layout_after(ending.decode(errors="replace"))

    def _layout_after(self, prompt: str) -> HarmonyLayout:
        """The layout of a free reply that goes on from this text."""
        _, _, last_message = prompt.rpartition(START)
        is_closed = last_message.endswith((END, RETURN, CALL))
        opened = None if is_closed else _OPENED_CHANNEL.search(last_message)
        return HarmonyLayout(
            ids=self._ids,
            markers={token: STAND_INS[text] for text, token in self._ids.items()},
            needs_role=is_closed,
            open_channel=opened[1] if opened else None,
        )
