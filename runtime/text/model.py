"""The public face of a loaded text model."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.files import MAX_TEXT_BYTES
from orbitquant.runtime.engine.request import seeded_generator
from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.engine.teacher_forcing import forced_logits, log_probabilities
from orbitquant.runtime.store.folder import refuse_songs
from orbitquant.runtime.store.loaded_model import LoadedModel, checked_ids
from orbitquant.runtime.store.placed_model import PlacedModel
from orbitquant.runtime.support.checks import MAX_COUNT, check_integer
from orbitquant.runtime.support.declarations import method_with_keywords
from orbitquant.runtime.support.options import Messages, PromptInput, Settings
from orbitquant.runtime.text.prompts import CheckedPrompt, Prompter, is_chat
from orbitquant.runtime.text.replies.reply import Event, Reply, Result
from orbitquant.runtime.text.replies.reply_text import ReplyText

_NOT_A_LIST_OF_PROMPTS = "generate_many takes a list of prompts. Put this one in a list, or call generate."


class Stream(Iterator[str]):
    """Pieces of text as they are generated. `result` is set after the last; `close` gives up early."""

    def __init__(self, pieces: Generator[str, None, Result]) -> None:
        self._pieces = pieces
        self.result: Result | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            if self.result is None:  # A generator returns its value only once.
                self.result = end.value
            raise StopIteration from None

    def close(self) -> None:
        """Cancels the request, if it has not ended."""
        self._pieces.close()

    def finish(self) -> Result:
        """Reads to the end, and returns the result."""
        for _ in self:
            pass
        if self.result is None:
            raise InputError("the stream was closed or failed, so it has no result. Start another.")
        return self.result


class TextModel(LoadedModel):
    """A loaded language model. Any number of threads may use it at once, and their requests then share decode steps."""

    def __init__(self, placed: PlacedModel, draft: PlacedModel | None = None, prompter: Prompter | None = None) -> None:
        """`prompter` is the model's own, if the caller has made it already."""
        super().__init__(placed)
        self.prompter = prompter or Prompter(placed.folder)
        self.prompter.defaults.warn_of_ignored_settings()
        self._scheduler = placed.load_scheduler(draft)

    @property
    def scheduler(self) -> Scheduler:
        self._check_open()
        return self._scheduler

    @method_with_keywords(Settings)
    def generate(self, prompt: PromptInput, settings: Settings) -> Result:
        """Continues a string or a list of ids, or answers a list of messages."""
        reply = self.begin_reply(prompt, settings)
        self.scheduler.complete([reply.generation()])
        return reply.result

    @method_with_keywords(Settings)
    def stream(self, prompt: PromptInput, settings: Settings) -> Stream:
        """Like `generate`, piece by piece. A bad request is refused here, not on the first piece."""
        return self.start(prompt, settings)

    @method_with_keywords(Settings)
    def generate_many(self, prompts: Iterable[PromptInput], settings: Settings) -> list[Result]:
        """Gives what `generate` would for each prompt in turn, but sooner, since the prompts share decode steps."""
        if isinstance(prompts, str):
            raise InputError(_NOT_A_LIST_OF_PROMPTS)
        checked = []
        for number, prompt in enumerate(prompts, 1):
            if isinstance(prompt, int | Mapping):  # An id or a message, and so a part of a single prompt.
                raise InputError(_NOT_A_LIST_OF_PROMPTS)
            try:
                checked.append(self.prompter.check(prompt, settings, self.network.max_length))
            except InputError as error:
                raise InputError(f"prompt {number}: {error}") from None
        replies = [self._reply(each, settings) for each in checked]
        self.scheduler.complete([reply.generation() for reply in replies])
        return [reply.result for reply in replies]

    def generate_song(self, **request_keys: Any) -> NoReturn:
        """Refuses, since only a song model makes songs."""
        refuse_songs(self.name)

    def tokenize(self, text_or_messages: str | Messages) -> list[int]:
        """The ids that `generate` takes for this prompt, with special tokens, chat template and images' placeholders."""
        if not (isinstance(text_or_messages, str) or is_chat(text_or_messages)):
            raise InputError("tokenize takes a string, or a list of messages with a role and a content.")
        return self.prompter.tokenize(text_or_messages, MAX_TEXT_BYTES, "the text", Settings()).ids

    def detokenize(self, ids: Sequence[int] | Tensor) -> str:
        """The text of some ids. As in a result's `text`, special tokens are left out."""
        tokenizer = self.prompter.require_tokenizer()
        if isinstance(ids, str):
            raise InputError("detokenize takes token ids, not a string. Call tokenize for the other direction.")
        if hasattr(ids, "__len__") and len(ids) == 0:
            return ""
        return tokenizer.decode(checked_ids(ids, self.prompter.vocabulary, MAX_COUNT, "ids"))

    def logits(self, ids: PromptInput, *, prefill: int = 1) -> Tensor:
        """float32 [tokens, vocabulary], teacher-forced: `prefill` ids and any images at once, the rest by steps."""
        prompt = self.prompter.encode(ids, self.max_length, "ids")
        check_integer("prefill", prefill, 1, len(prompt.ids))
        return forced_logits(self.scheduler, prompt.ids, prefill, prompt.spans)

    def score(self, text_or_ids: PromptInput) -> Tensor:
        """The log-probability of each token after the first, given those before it, as float32 [tokens - 1]."""
        prompt = self.prompter.encode(text_or_ids, self.max_length, "ids")
        return log_probabilities(self.scheduler, prompt.ids, prompt.spans)

    def start(
        self, prompt: PromptInput, settings: Settings, on_reasoning: Callable[[str], object] | None = None
    ) -> Stream:
        """A stream of the answer. As it is read, `on_reasoning` gets the pieces of any thinking that is kept apart."""
        return Stream(self._pieces(self.begin_reply(prompt, settings), on_reasoning))

    def begin_reply(self, prompt: PromptInput, settings: Settings) -> Reply:
        """Checks a request and settles its randomness, without running it."""
        return self._reply(self.prompter.check(prompt, settings, self.network.max_length), settings)

    def replies_to(self, checked: CheckedPrompt, settings: Settings, count: int) -> list[Reply]:
        """Several replies to one checked prompt. Each has the seed after that of the one before."""
        replies = [self._reply(checked, settings)]
        while len(replies) < count:
            if settings.seed is not None:
                settings = replace(settings, seed=(int(settings.seed) + 1) % 2**64)
            replies.append(self._reply(checked, settings))
        return replies

    def warm_up(self) -> None:
        self._run_first_request(self.prompter.text_ids)

    def _reply(self, prompt: CheckedPrompt, settings: Settings) -> Reply:
        """Gives a checked prompt its randomness. That advances the caller's generator, if there is one."""
        text = ReplyText(self.prompter, prompt, settings)
        device = self.network.backend.device
        generator = settings.generator
        seed = None
        if generator is None:
            generator, seed = seeded_generator(settings.seed, settings.draw, device)
        return Reply(self, prompt.request.drawing_from(generator, settings.draw, device), seed, text)

    def _pieces(self, reply: Reply, on_reasoning: Callable[[str], object] | None) -> Generator[str, None, Result]:
        """Runs a reply and yields its text. While too much of that is unread, others' calls do not advance it."""
        scheduler = self.scheduler
        events = deque[Event]()

        def on_event(event: Event) -> None:
            events.append(event)
            backlog.count_written()

        generation = reply.generation(on_event)
        backlog = generation.group.backlog
        with scheduler.submitted(generation):
            while True:
                scheduler.run_until(lambda: events or generation.ended)
                if not events:  # It has failed without a call to its listener, as it does in a forked child.
                    assert generation.error is not None
                    raise generation.error
                event = events.popleft()
                backlog.count_read()
                if isinstance(event, Result):
                    return event
                if isinstance(event, BaseException):
                    raise event
                if event.reasoning and on_reasoning:
                    on_reasoning(event.reasoning)
                if event.text:
                    yield event.text

    def _unload(self) -> None:
        self._scheduler.close()
