"""A draft head on a back end: a model's own MTP layer, or the layers of an assistant."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from orbitquant.kernels.cache import Cache
from orbitquant.kernels.op import Op
from orbitquant.kernels.recurrent import Delay, States
from orbitquant.runtime.families.architecture import Architecture, DraftHeadSpec
from orbitquant.runtime.families.layer_specs import AttentionSpec
from orbitquant.runtime.network.draft_links import link_of
from orbitquant.runtime.network.head import DraftLogits
from orbitquant.runtime.network.layer import Layer, load_layers
from orbitquant.runtime.network.mixers import AttentionMixer, MixTokens, PromptSpan
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.network.spans import NO_SPANS, SpanInputs
from orbitquant.runtime.network.workspace import Workspace

# An assistant's query stands one position before the model's, and its window holds one key more than the model's does.
_ASSISTANT_LOOKBACK = 2


class DraftHead:
    """Guesses the token after next. `follow_ops` come after the model's layers, and `draft_ops` make one guess.

    Its state, of `state_size` floats for each sequence, is the model's latest hidden state.
    """

    def __init__(self, spec: DraftHeadSpec, loader: Loader, logits: DraftLogits, model: Network) -> None:
        self.spec = spec
        self.state_size = spec.state_size
        self.logits = logits
        self.layers = load_layers(spec.layers, loader, model.tables)
        self.writers: dict[AttentionMixer, AttentionMixer] = {}  # For an assistant's layers, whose cache each reads.
        self._embedding = model.embedding
        self._link = link_of(spec, loader, model.head.norm)

    @classmethod
    def of_model(cls, spec: DraftHeadSpec, loader: Loader, model: Network) -> "DraftHead":
        """Loads a model's own MTP layer, which shares its embedding and its head."""
        return cls(spec, loader, DraftLogits(model.architecture.head, loader, model.head), model)

    @classmethod
    def of_assistant(cls, assistant: Architecture, loader: Loader, model: Network) -> "DraftHead":
        """Loads an assistant that has been checked against the model."""
        assert assistant.draft_head
        writers = []
        layers = []
        for layer in assistant.draft_head.layers:
            assert isinstance(layer.mixer, AttentionSpec)
            index = model.architecture.last_writer_like(layer.mixer)
            assert index is not None
            writer = model.layers[index].attention
            window = layer.mixer.window + 1 if layer.mixer.window else 0
            layers.append(replace(layer, mixer=replace(layer.mixer, rope=writer.spec.rope, window=window)))
            writers.append(writer)
        spec = replace(assistant.draft_head, layers=tuple(layers))
        head = cls(spec, loader, DraftLogits(assistant.head, loader), model)
        for loaded, writer in zip(head.layers, writers, strict=True):
            loaded.attention.read_keys_of(writer)
            head.writers[loaded.attention] = writer
        return head

    @property
    def cache_layers(self) -> Sequence[Layer]:
        """Its layers that store keys and values."""
        return self.layers if self.spec.has_cache else ()

    @property
    def lookback(self) -> int:
        """How many positions it reads before a sliding window of the model."""
        return _ASSISTANT_LOOKBACK if self.writers else 0

    def follow_ops(
        self,
        states: States,
        residual: Tensor,
        work: Workspace,
        cache_of: Callable[[AttentionMixer], Cache],
        chunk: PromptSpan | None,
        spans: SpanInputs,
    ) -> Iterator[Op]:
        """Yields the ops that keep its state and its cache up to date, given the model's residual [rows, width].

        A key depends only on the layer's input, so the layer's attention and MLP need not run for that. `chunk` is
        None in a decode step.
        """
        hidden = yield from self._link.hidden_state_ops(residual, work)
        if not self.cache_layers:
            yield Delay(states, hidden, work.floats("sublayer", self.state_size))
            return
        yield Delay(states, hidden, self.hidden_input(work))
        [layer] = self.cache_layers
        yield from self._input_ops(states.rows, work, spans)
        yield from layer.caching_ops(states.rows, self._link.residual(work), cache_of(layer.attention), chunk, work)

    def hidden_input(self, work: Workspace) -> Tensor:
        """The buffer [rows, state_size] from which `draft_ops` take a hidden state, and in which they leave the next."""
        return self._link.hidden_input(work)

    def draft_ops(
        self, rows: Tensor, logits: Tensor, first_id: int, work: Workspace, mixing: Callable[[Layer], MixTokens]
    ) -> Iterator[Op]:
        """Yields the ops from the rows' tokens to the logits [rows, ids] of the tokens after them."""
        yield from self._input_ops(rows, work)
        for layer in self.layers:
            yield from layer.ops(self._link.residual(work), work, mixing(layer))
        result = yield from self._link.result_ops(work)
        yield from self.logits.ops(result, logits, work, first_id)

    def _input_ops(self, rows: Tensor, work: Workspace, spans: SpanInputs = NO_SPANS) -> Iterator[Op]:
        """Yields the ops from the rows' tokens and the `hidden_input` to the layers' input."""
        embedded = self._link.embedding_input(work)
        yield self._embedding.op(rows, embedded)
        yield from spans.overwriting_ops(embedded)
        yield from self._link.fusion_ops(work)
