"""Runs every check, and records the verdict and its evidence in a receipt."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from orbitquant.errors import InputError, MemoryShortage, NumericalError
from orbitquant.files import sha256
from orbitquant.formats.checkpoint import ACTIVATIONS
from orbitquant.formats.manifest import DamagedCheckpoint
from orbitquant.formats.quantized_format import QuantizedCheckpoint
from orbitquant.kernels.backend import TorchBackend
from orbitquant.runtime.engine.budget import free_bytes
from orbitquant.runtime.engine.footprint import weight_bytes
from orbitquant.runtime.engine.options import EngineOptions
from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.engine.teacher_forcing import forced_logits
from orbitquant.runtime.load import open_draft, place_draft, place_model
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.quantize.samples import Budget, sample_text
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.store.placed_model import PlacedModel
from orbitquant.runtime.store.placement import choose_device
from orbitquant.runtime.store.room import assumes_memory
from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.support import environment
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.support.progress import progress, readable_size
from orbitquant.runtime.text.prompts import Prompter
from orbitquant.runtime.verify.cases import PROMPT_TOKENS, CaseResult, run_case
from orbitquant.runtime.verify.drafts import DraftScore, score_drafts
from orbitquant.runtime.verify.metrics import STRICT_TOLERANCE, AcousticScore, TextScore, TextScorer
from orbitquant.runtime.verify.provenance import MissingSource, changed_files, open_source, source_differences
from orbitquant.runtime.verify.weights import tensor_errors

TEXT_TOKENS = 2048
WINDOW_TOKENS = 512
MOST_TENSOR_ERROR = 0.6  # A relative L2 error. Correct 2-bit rounding gives 0.34, zeros give 1 and noise gives 1.4.
_CASE_ALLOWANCE = 4  # A case may have this many times the KL limit, since its mean over few steps is noisy.
_LONGEST_REFERENCE = 32768  # More than any check takes. The reference fills its position tables at once.
_SAMPLED = Budget(sequences=8, length=256, seed=1)  # The seed differs from calibration's.

NOT_ESTABLISHED = (
    "Quality on other text, on longer contexts or on any task.",
    "That sampled or greedy text equals the source's: a decision bound covers one step and 32 tokens.",
    "Anything about another device, build or set of options.",
    "That this runtime reads the architecture as its authors meant: the reference is its own float32 torch ops.",
)
NOT_ESTABLISHED_FOR_SONGS = "How a song sounds: only short openings are compared, and the VAE is not run."


@dataclass(frozen=True)
class Check:
    """A figure that is judged."""

    name: str
    value: float
    limit: float
    complaint: str  # The failure to report if the value is above the limit.
    error: float | None = None  # Half the width of its 95% interval.

    @property
    def passed(self) -> bool:
        return self.value <= self.limit


@dataclass
class Receipt:
    """The verdict on a model, with all that it rests on."""

    passed: bool = False
    failures: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    model: dict[str, Any] = field(default_factory=dict)
    source: dict[str, Any] = field(default_factory=dict)
    arithmetic: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)
    worst_tensor: dict[str, Any] = field(default_factory=dict)
    text_origin: str | None = None
    text: TextScore | None = None
    acoustics: AcousticScore | None = None  # Only for a song model.
    drafts: DraftScore | None = None  # Only for a model that has a draft head or a draft model.
    cases: dict[str, CaseResult] = field(default_factory=dict)
    versions: dict[str, str | None] = field(default_factory=environment.versions)
    build: dict[str, dict[str, str]] = field(default_factory=environment.build)
    does_not_establish: tuple[str, ...] = NOT_ESTABLISHED


def verify(
    model: str,
    against: str | None,
    text: str | None,
    options: LoadOptions,
    max_kl: float | None,
    text_tokens: int = TEXT_TOKENS,
) -> Receipt:
    """Checks a model's files, and compares its weights and predictions with those of its source.

    Raises MissingSource if the files are intact, but the source that the manifest names is not to be had, and
    MemoryShortage if it does not fit.
    """
    receipt = Receipt()
    try:
        given = open_folder(model, options.revision, options.adapter)
        receipt.failures += changed_files(given)
        try:
            source = open_source(given, against)
            _check_room_for_reference(given, source, choose_device(options.device))
        except (MissingSource, MemoryShortage):
            if receipt.failures:
                return receipt
            raise
        if given.makes_songs and text is not None:
            raise InputError("a song model is measured on its own songs. Leave out --text-file.")
        draft = open_draft(given, options)
        placed = place_model(given, options)
        receipt.model = _identity(placed.folder)
        receipt.source = _identity(source)
        receipt.arithmetic = _arithmetic(placed)
        receipt.limits = {
            "mean_kl": _usual_kl_limit(placed) if max_kl is None else max_kl,
            "tensor_error": MOST_TENSOR_ERROR,
            "strict_tolerance": STRICT_TOLERANCE,
        }
        if given.makes_songs:
            receipt.limits["velocity_error"] = _usual_velocity_limit(placed)
            receipt.does_not_establish += (NOT_ESTABLISHED_FOR_SONGS,)
        if placed.folder is not given:  # Its cached copy is what runs.
            receipt.failures += changed_files(placed.folder)
        receipt.failures += source_differences(placed.folder, source)
        subject = placed.load_scheduler(place_draft(draft, placed) if draft else None)
        _measure(receipt, placed, subject, source, text, text_tokens)
        receipt.checks = list(_checks(receipt))
        receipt.failures += [check.complaint for check in receipt.checks if not check.passed]
    except (DamagedCheckpoint, NumericalError) as error:
        receipt.failures.append(str(error))
    receipt.passed = not receipt.failures
    return receipt


def _check_room_for_reference(given: ModelFolder, source: ModelFolder, device: torch.device) -> None:
    """Refuses a source whose weights alone exceed the free memory in float32. Its n-gram tables stay on disk."""
    needed = weight_bytes(source.architecture.without_draft_head(), 32, 32)
    free = free_bytes(device)
    if needed <= free or assumes_memory():
        return
    outcome = "nothing was measured"
    if isinstance(given.checkpoint, QuantizedCheckpoint):
        outcome = f"all files of {given.name} match its manifest, but {outcome}"
    way_out = "Use a machine with more memory." if device.type == "cpu" else "Try --device cpu."
    raise MemoryShortage(
        f"{outcome}, since {source.name} takes {readable_size(needed)} in float32, "
        f"and {device} has {readable_size(free)} free. {way_out}"
    )


def _identity(folder: ModelFolder) -> dict[str, Any]:
    tower_paths = folder.tower.checkpoint.files.paths if folder.tower else []
    paths = {path.name: path for path in [*folder.checkpoint.files.paths, *tower_paths]} | folder.companions()
    adapter = {"adapter": folder.adapter.name} if folder.adapter else {}
    return adapter | {
        "name": folder.name,
        "revision": folder.base.commit,
        "files": {name: sha256(path) for name, path in paths.items()},
    }


def _arithmetic(placed: PlacedModel) -> dict[str, Any]:
    """The hardware and the number formats with which the model ran."""
    loader = placed.loader
    return environment.hardware(loader.backend) | {
        "weights": loader.checkpoint.recipe,
        "activations": asdict(loader.activations),
        "cache": str(placed.engine_options.cache_dtype).removeprefix("torch."),
        "attention": placed.options.attention,
        "selected_head": placed.selects_logits,
        "fallbacks": placed.fallbacks,
        "reference": "float32 torch ops",
    }


def _usual_kl_limit(placed: PlacedModel) -> float:
    """The default limit on the mean KL, set above what an intact small model shows at this precision.

    docs/quality.md has those figures.
    """
    checkpoint = placed.loader.checkpoint
    recipe = checkpoint.recipe
    activations = placed.loader.activations
    coarse_activations = activations.quantizer == "codebook" and activations.bits < 8
    narrow_weights = recipe.startswith(("w2", "w3"))
    if isinstance(checkpoint, QuantizedCheckpoint):
        bits = checkpoint.manifest.get("bits")  # Format version 1 has no such key.
        narrow_weights = isinstance(bits, int | float) and bits < 4
    if coarse_activations or narrow_weights:
        return 1.5
    return 0.5 if recipe.startswith("w4") else 0.05


def _usual_velocity_limit(placed: PlacedModel) -> float:
    """The limit on the acoustic stage's relative velocity error.

    It is loose, since only random weights have been measured. A stage that outputs zeros has an error of 1.
    """
    return 0.1 if placed.loader.checkpoint.recipe.startswith(("w8", "none")) else 0.6


def _measure(
    receipt: Receipt, placed: PlacedModel, subject: Scheduler, source: ModelFolder, text: str | None, text_tokens: int
) -> None:
    """Runs the model beside its source in float32, and puts the figures into the receipt."""
    context = min(subject.network.max_length, source.architecture.rope_switch or _LONGEST_REFERENCE, _LONGEST_REFERENCE)
    exact = Loader(source.checkpoint, TorchBackend(placed.loader.backend.device, torch.float32), ACTIVATIONS["none"])
    reference = Scheduler(Network(source.architecture, exact, context), EngineOptions(torch.float32))

    errors = {name: error if math.isfinite(error) else 1e30 for name, error in tensor_errors(placed.folder, source)}
    worst = max(errors, key=errors.__getitem__)
    receipt.worst_tensor = {"name": worst, "error": errors[worst]}

    prompter = Prompter(source)
    if source.makes_songs:
        from orbitquant.runtime.verify.songs import Side, compare_songs

        receipt.text_origin = "songs sampled from the source"
        subject_side = Side(placed.folder, placed.loader, subject.network)
        reference_side = Side(source, exact, reference.network)
        receipt.acoustics, windows = compare_songs(subject_side, reference_side)
    elif text is None:
        receipt.text_origin = "sampled from the source"
        windows = sample_text(reference.network, prompter, _SAMPLED.within(context))
    else:
        receipt.text_origin = f"given, SHA-256 {hashlib.sha256(text.encode()).hexdigest()}"
        windows = text_windows(text, prompter, min(WINDOW_TOKENS, context), text_tokens)
    with progress("Comparing with the source", len(windows) + len(PROMPT_TOKENS)) as advance:
        scorer = TextScorer()
        for ids in windows:
            scorer.add(ids, forced_logits(reference, ids, len(ids)), forced_logits(subject, ids, 1))
            advance(1)
        receipt.text = scorer.score()
        all_ids = [token for ids in windows for token in ids]
        for name in PROMPT_TOKENS:
            receipt.cases[name] = run_case(name, subject, reference, all_ids, context)
            advance(1)
        if not source.makes_songs:
            receipt.drafts = score_drafts(subject, windows, prompter.text_ids)


def text_windows(text: str, prompter: Prompter, length: int, tokens: int = TEXT_TOKENS) -> list[list[int]]:
    """Splits a text's first tokens into windows, each of which starts with the tokenizer's BOS, if any."""
    if prompter.tokenizer is None:
        raise InputError("a text file needs a tokenizer, and the source's folder has none. Leave it out.")
    start = prompter.tokenizer.start_ids
    step = length - len(start)
    ids = prompter.tokenizer.encode_rendered(text[: 64 * tokens])[:tokens]  # The rest of a long file is not tokenized.
    if len(ids) < 2:
        raise InputError(f"the text file has {len(ids)} token(s). Give more text.")
    return [[*start, *ids[begin : begin + step]] for begin in range(0, len(ids), step)]


def _checks(receipt: Receipt) -> Iterator[Check]:
    """Pairs each of a receipt's figures with its limit."""

    def mean_kl(where: str, score: TextScore | CaseResult, limit: float) -> Check:
        complaint = f"the mean KL {where} is {score.mean_kl:.3g}, above {limit:g}."
        return Check(f"mean KL {where}", score.mean_kl, limit, complaint, score.mean_kl_error)

    most_kl = receipt.limits["mean_kl"]
    tensor = receipt.worst_tensor["name"]
    error = receipt.worst_tensor["error"]
    complaint = f"{tensor} is {error:.0%} off its source; rounding explains at most {MOST_TENSOR_ERROR:.0%}."
    yield Check("relative error of the worst tensor", error, MOST_TENSOR_ERROR, complaint)
    if receipt.text:
        yield mean_kl("on the text", receipt.text, most_kl)
    if receipt.acoustics:
        error = receipt.acoustics.velocity_error
        most = receipt.limits["velocity_error"]
        complaint = f"the acoustic stage's velocity is {error:.0%} off its source's, above {most:.0%}."
        yield Check("relative error of the acoustic velocity", error, most, complaint)
    for name, case in receipt.cases.items():
        where = f"after the {name} prompt"
        yield mean_kl(where, case, _CASE_ALLOWANCE * most_kl)
        complaint = f"the cache lost {case.cache_rows_lost} row(s) {where}."
        yield Check(f"cache rows lost {where}", case.cache_rows_lost, 0, complaint)
        complaint = f"{where}, greedy decoding did not choose the model's own best token."
        yield Check(f"wrong greedy choices {where}", int(not case.sampler_agrees), 0, complaint)
