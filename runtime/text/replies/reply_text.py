"""The way from a reply's tokens to its parts: the detokenizer, then the parser, then the stop strings."""

from collections.abc import Collection

from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.prompts import CheckedPrompt, Prompter
from orbitquant.runtime.text.replies.interface import Parser
from orbitquant.runtime.text.replies.parts import Parts
from orbitquant.runtime.text.tokens.streaming import Detokenizer, StopFilter


class ReplyText:
    """Turns one reply's tokens into its thinking, answer and calls.

    Stop strings apply to the answer alone. Without a tokenizer a reply has no text.
    """

    def __init__(self, prompter: Prompter, prompt: CheckedPrompt, settings: Settings) -> None:
        self.tokenizer = prompter.tokenizer
        self.reasoning_tokens = 0  # Those that have opened, continued or closed the thinking.
        self.earlier_call_ids = prompt.call_ids
        self._parser: Parser | None = None
        self._detokenizer: Detokenizer | None = None
        self._markup: Collection[int] = ()  # Special tokens that end no answer, for as long as none has begun.
        # A schema's grammar lets the model begin with whitespace, which is no part of the value.
        self._drops_leading_space = settings.json_schema is not None and not prompt.layout.begun
        if self.tokenizer is None:
            self._stops = StopFilter(settings.stop)
            return

        replies = prompter.chat_format.replies
        layout = prompt.layout
        is_plain_chat = not (prompt.continues_text or settings.chat_options or settings.answer_formats)
        if is_plain_chat:
            layout = replies.plain_layout(prompt.request.prompt)
        self._parser = layout.parser()
        if not layout.begun:
            self._markup = layout.markers.keys()

        context = prompt.request.prompt if prompt.continues_text else ()
        markers = dict(layout.markers)
        if prompt.request.constraint:  # The grammar counts a first token's leading space, so the text must keep it.
            context = self.tokenizer.word_ids
            markers |= replies.markers
        self._detokenizer = Detokenizer(self.tokenizer, context, markers)

        stops = settings.stop
        if not (stops or settings.ignore_eos or settings.answer_formats):
            stops = prompter.defaults.stop_strings
        self._stops = StopFilter(stops, self.tokenizer.special_tokens)

    @property
    def stopped(self) -> bool:
        """Whether the answer has reached a stop string."""
        return self._stops.stopped

    @property
    def stop_string(self) -> str | None:
        """The stop string that the answer has reached, if any."""
        return self._stops.found

    def push(self, token: int) -> Parts:
        """Takes the next token, and returns what can be shown now, which is often nothing."""
        was_thinking = self._is_thinking()
        parts = self._parse(self._detokenizer.push(token) if self._detokenizer else "")
        if was_thinking or self._is_thinking():
            self.reasoning_tokens += 1
        if parts.text:
            self._markup = ()
        parts.text = self._stops.push(self._trimmed(parts.text), None if token in self._markup else token)
        if len(parts.pieces) > len(parts.calls):  # A call is under way, so the text before it has ended.
            parts.text += self._stops.release()
        return parts

    def finish(self, *, was_cut: bool) -> Parts:
        """Returns what was held back. `was_cut` says that the model did not end the reply itself."""
        if self._detokenizer is None or self.stopped:
            return Parts()
        parts = self._parse(self._detokenizer.flush())
        if self._parser:
            parts = parts.followed_by(self._parser.finish(was_cut=was_cut))
        parts.text = self._stops.push(self._trimmed(parts.text)) + self._stops.release()
        return parts

    def _is_thinking(self) -> bool:
        return self._parser is not None and self._parser.is_thinking

    def _parse(self, piece: str) -> Parts:
        return self._parser.push(piece) if self._parser else Parts(piece)

    def _trimmed(self, text: str) -> str:
        if self._drops_leading_space:
            text = text.lstrip()
            self._drops_leading_space = not text
        return text
