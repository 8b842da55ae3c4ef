"""A PEFT LoRA adapter, merged into its base model's weights one matrix at a time, as they are read."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.files import read_json
from orbitquant.formats.checkpoint import Checkpoint, Linear
from orbitquant.formats.tensor_files import TensorFiles
from orbitquant.method.weights import Weight

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    # The others, such as PiSSA and LoftQ, train against a changed base, which the adapter does not hold.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}
# The settings of PEFT that switch on a variant which is not merged here.
_UNMERGEABLE_VARIANTS = {
    *("alora_invocation_tokens", "layer_replication", "lora_bias", "trainable_token_indices", "use_qalora"),
    *("use_bdlora", "arrow_config", "kasa_config", "megatron_config", "monteclora_config"),
}
# Training tools add keys of their own, which PEFT ignores. Only a later PEFT than this one can have a new variant.
_LATEST_KNOWN_PEFT = (0, 22)
_VARIANT_SWITCH = re.compile(r"use_(?!dora$|rslora$)\w+|(?!eva_|runtime_)\w+_config")
_FIRST_PEFT_WITH_UPRIGHT_EXPERTS = (0, 19)  # Earlier ones take a stack's outputs for its inputs.

_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?P<part>lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?|(?:base_layer\.)?(?:weight|bias))"
)
_STACKS = ("down_proj", "gate_up_proj")  # PEFT wraps the experts once for each, with the first one outermost.
_STACK_WRAPPER = re.compile(r"(?P<experts>.+\.experts)(?P<inner>\.base_layer)?")
_EXPERT_MATRIX = re.compile(r"(?P<experts>.+\.experts)\.(?P<index>\d+)\.(?P<kind>gate|up|down)_proj")

Shapes = dict[str, tuple[int, ...]]


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """An adapter's settings. A variant that cannot be merged here is refused by name."""
    settings = {"peft_type": None} | read_json(folder / ADAPTER_CONFIG)
    is_from_later_peft = _peft_version(settings) > _LATEST_KNOWN_PEFT
    for key, value in settings.items():
        is_variant = key in _UNMERGEABLE_VARIANTS or (is_from_later_peft and _VARIANT_SWITCH.fullmatch(key))
        if (value and is_variant) or (key in _CHOICES and value not in _CHOICES[key]):
            _refuse(folder / ADAPTER_CONFIG, f"has {key} = {value!r}")
    return settings


def _peft_version(settings: dict[str, Any]) -> tuple[int, ...]:
    """The major and minor version that saved an adapter. It is empty, and so the lowest, if none is recorded."""
    return tuple(int(number) for number in re.findall(r"\d{1,9}", str(settings.get("peft_version")))[:2])


def _refuse(path: Path, what: str) -> NoReturn:
    raise InputError(f"{path} {what}, which cannot be merged here. Merge it with PEFT, and load the result.")


class Factors(NamedTuple):
    """The names of the two tensors whose product is added to a weight."""

    up: str  # [outputs, rank]
    down: str  # [rank, inputs]


class Adapter:
    """An adapter's tensors, by the base's module that they change and by their part in it, such as `lora_A.weight`.

    A stack of experts' matrices, such as `mlp.experts.gate_up_proj`, counts as a module.
    """

    def __init__(self, folder: Path, rename: Callable[[str], str], ignored: str) -> None:
        """`rename` maps the base's tensor names to ours, and `ignored` matches the modules to pass over."""
        self.settings = read_adapter_config(folder)
        self.path = folder / ADAPTER_WEIGHTS
        if not self.path.is_file():
            raise InputError(
                f"{folder} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}, and pickles are not read. "
                "Save the adapter as safetensors, or delete that config if it is merged already."
            )
        self.files = TensorFiles([self.path])
        self.parts: dict[str, dict[str, str]] = defaultdict(dict)
        self._peft_names: dict[str, str] = {}
        for name in sorted(self.files.names):
            match = _TENSOR_NAME.fullmatch(name)
            if not match:
                _refuse(self.path, f"holds {name}")
            peft_name = self._stack_name(match["module"]) or match["module"]
            module = rename(f"{peft_name}.weight").removesuffix(".weight")
            if not re.fullmatch(ignored, module):
                self.parts[module][match["part"].replace("vector.weight", "vector")] = name
                self._peft_names[module] = peft_name

    def replacement(self, tensor_name: str) -> str | None:
        """The name of the tensor that takes the place of one of the base's, if there is one."""
        module, _, kind = tensor_name.rpartition(".")
        parts = self.parts.get(module, {})
        return parts.get(kind) or parts.get(f"base_layer.{kind}")

    def factors(self, module: str) -> Factors | None:
        """The names of a module's two factors, if the adapter has them."""
        parts = self.parts.get(module, {})
        for up, down in (("lora_B.weight", "lora_A.weight"), ("lora_embedding_B", "lora_embedding_A")):
            if up in parts and down in parts:
                return Factors(parts[up], parts[down])
        return None

    def shape(self, name: str) -> tuple[int, ...]:
        return self.files.header(name).shape

    def scaling(self, module: str, rank: int) -> float:
        """The number that multiplies the product of a module's factors."""
        target = self._peft_names[module]
        if self._is_target_parameter(f"{target}.weight"):
            target = f"{target}.weight"
        try:
            patterns = (self.settings.get("alpha_pattern") or {}).items()
            own_alphas = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", target))
            alpha = next(own_alphas, self.settings.get("lora_alpha", 8))
            return float(alpha / (rank**0.5 if self.settings.get("use_rslora") else rank))
        except (AttributeError, TypeError, ZeroDivisionError, re.error):
            raise InputError(f"the rank, lora_alpha or alpha_pattern of {self.path} is invalid. Correct it.") from None

    def _is_target_parameter(self, name: str) -> bool:
        targets = self.settings.get("target_parameters")
        return isinstance(targets, list) and any(f".{name}".endswith(f".{target}") for target in targets)

    def _stack_name(self, peft_module: str) -> str | None:
        """The stack that a wrapper around the experts changes. Only its depth among the wrappers tells which."""
        wrapper = _STACK_WRAPPER.fullmatch(peft_module)
        if not wrapper:
            return None
        stacks = [f"{wrapper['experts']}.{stack}" for stack in _STACKS]
        targeted = [stack for stack in stacks if self._is_target_parameter(stack)]
        depth = 1 if wrapper["inner"] else 0
        return targeted[depth] if depth < len(targeted) else None


class _ExpertStack(NamedTuple):
    """The matrices [experts, outputs, inputs] that one pair of factors changes."""

    experts: int
    outputs: int
    inputs: int


class _StackedExpertUpdates:
    """The changes to single experts' matrices, from factors that each cover a whole stack."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._stacks: dict[str, _ExpertStack] = {}
        # The experts of a layer are read in a row, and they all need the same four tensors.
        self._read = lru_cache(4)(lambda name: adapter.files[name].float())

    def place(self, linears: list[Linear]) -> Shapes:
        """Finds the stacks among a model's matrices, and returns the shapes that their factors must have."""
        for linear in linears:
            matrix = _EXPERT_MATRIX.fullmatch(linear.name)
            if matrix:  # Experts are listed in their order, so the last one leaves their count.
                outputs = linear.outputs if matrix["kind"] == "down" else 2 * linear.outputs
                self._stacks[_stack_of(matrix)] = _ExpertStack(int(matrix["index"]) + 1, outputs, linear.inputs)

        shapes: Shapes = {}
        for name, stack in self._stacks.items():
            factors = self._adapter.factors(name)
            if factors is None:
                continue
            self._check_column_order()
            rank = _rows(self._adapter.shape(factors.down)) // stack.experts
            self._adapter.scaling(name, rank)  # It refuses an invalid rank or alpha.
            is_transposed = self._is_transposed(stack, factors)
            shapes[factors.up] = (stack.inputs if is_transposed else stack.outputs, rank * stack.experts)
            shapes[factors.down] = (rank * stack.experts, stack.outputs if is_transposed else stack.inputs)
        return shapes

    def update(self, linear: Linear) -> Tensor | None:
        """What is added [outputs, inputs] to a matrix, if it is an expert's and its stack has factors."""
        matrix = _EXPERT_MATRIX.fullmatch(linear.name)
        factors = self._adapter.factors(_stack_of(matrix)) if matrix else None
        if matrix is None or factors is None:
            return None
        name = _stack_of(matrix)
        stack = self._stacks[name]
        expert = int(matrix["index"])
        # PEFT groups the rows of `down` by expert, but the columns of `up` by rank.
        down = self._read(factors.down).unflatten(0, (stack.experts, -1))[expert]
        up = self._read(factors.up).unflatten(1, (-1, stack.experts))[:, :, expert]
        update: Tensor = self._adapter.scaling(name, len(down)) * up @ down
        if self._is_transposed(stack, factors):
            update = update.T
        return update[linear.outputs :] if matrix["kind"] == "up" else update[: linear.outputs]

    def _is_transposed(self, stack: _ExpertStack, factors: Factors) -> bool:
        if stack.outputs == stack.inputs:
            return _peft_version(self._adapter.settings) < _FIRST_PEFT_WITH_UPRIGHT_EXPERTS
        return _rows(self._adapter.shape(factors.up)) == stack.inputs

    def _check_column_order(self) -> None:
        """Unsloth may group the columns of `up` by expert, which no shape shows. Only its later versions record it."""
        settings = self._adapter.settings
        is_from_unsloth = "unsloth" in f"{list(settings)} {settings.get('auto_mapping')}"
        if settings.get("lora_B_layout", None if is_from_unsloth else "rank_major") != "rank_major":
            raise InputError(
                f"{self._adapter.path} may have the experts in Unsloth's own order, since its lora_B_layout is not "
                "rank_major. Merge it with Unsloth, and load the result."
            )


def _stack_of(matrix: re.Match[str]) -> str:
    return f"{matrix['experts']}.{'down_proj' if matrix['kind'] == 'down' else 'gate_up_proj'}"


def _rows(shape: tuple[int, ...]) -> int:
    return shape[0] if shape else 0


class MergedCheckpoint(Checkpoint):
    """An unquantized model with an adapter applied, in float32. Call `check` before reading from it."""

    def __init__(self, base: Checkpoint, adapter: Adapter, tied_to: Linear | None) -> None:
        """`tied_to` is the embedding, if the base has no head of its own."""
        super().__init__(base.files)
        self._base = base
        self._adapter = adapter
        self._tied_to = tied_to
        self._experts = _StackedExpertUpdates(adapter)

    def weight(self, linear: Linear) -> Weight:
        matrix = self._merged(linear.name, self._starting_matrix(linear))
        update = self._experts.update(linear)
        if update is not None:
            matrix = matrix.float() + update
        return Weight.dense(matrix)

    def tensor(self, name: str) -> Tensor:
        replacement = self._adapter.replacement(name)
        tensor = self._adapter.files[replacement] if replacement else self._base.tensor(name)
        return self._merged(name.removesuffix(".weight"), tensor)

    def check(self, linears: list[Linear], shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuses the adapter unless each of its tensors has a place among these, and fits there."""
        adapter = self._adapter
        wanted = self._experts.place(linears)
        for linear in linears:
            if not linear.mxfp4:  # The sum would need a second rounding.
                wanted |= self._shapes_for(linear)
        for name, shape in shapes.items():
            if len(shape) == 2 and name.endswith(".weight"):  # A matrix that is never quantized, such as a router.
                wanted |= self._shapes_for(Linear(name.removesuffix(".weight"), shape[0], shape[1]))
                continue
            replacement = adapter.replacement(name)
            if replacement:
                wanted[replacement] = shape

        for name in (name for parts in adapter.parts.values() for name in parts.values()):
            if name not in wanted:
                _refuse(adapter.path, f"holds {name}")
            if adapter.shape(name) != wanted[name]:
                raise InputError(
                    f"{adapter.path} has {name} as {list(adapter.shape(name))}, where the base needs "
                    f"{list(wanted[name])}. Use its own base; if it resized the vocabulary, merge it with PEFT first."
                )
            adapter.files.require(name, wanted[name])

    def _shapes_for(self, linear: Linear) -> Shapes:
        """The shapes that the adapter's tensors for one matrix must have."""
        adapter = self._adapter
        parts = adapter.parts.get(linear.name, {})
        shape = (linear.outputs, linear.inputs)
        shapes: Shapes = {}
        replacement = adapter.replacement(f"{linear.name}.weight")
        if replacement:
            shapes[replacement] = shape[::-1] if linear.transposed else shape
        factors = adapter.factors(linear.name)
        if factors is None:
            return shapes

        outputs, inputs = shape[::-1] if "lora_embedding_A" in parts else shape
        rank = _rows(adapter.shape(factors.down))
        adapter.scaling(linear.name, rank)  # It refuses an invalid rank or alpha.
        shapes[factors.up] = (outputs, rank)
        shapes[factors.down] = (rank, inputs)
        if adapter.settings.get("use_dora"):
            if "lora_magnitude_vector" not in parts:
                _refuse(adapter.path, "lacks DoRA's lengths")
            shapes[parts["lora_magnitude_vector"]] = (outputs,)
        return shapes

    def _merged(self, module: str, matrix: Tensor) -> Tensor:
        """A module's matrix [outputs, inputs], plus the product of its factors if it has any."""
        adapter = self._adapter
        factors = adapter.factors(module)
        if factors is None:
            return matrix
        parts = adapter.parts[module]
        up = adapter.files[factors.up].float()
        down = adapter.files[factors.down].float()
        is_embedding = "lora_embedding_A" in parts
        matrix = matrix.T.float() if is_embedding else matrix.float()
        matrix = matrix.addmm(up, down, alpha=adapter.scaling(module, len(down)))
        if "lora_magnitude_vector" in parts:  # DoRA learns each output's length apart.
            matrix *= (adapter.files[parts["lora_magnitude_vector"]].float() / matrix.norm(dim=1))[:, None]
        return matrix.T if is_embedding else matrix

    def _starting_matrix(self, linear: Linear) -> Tensor:
        """The matrix to which a module's factors are added: the adapter's replacement, or else the base's."""
        adapter = self._adapter
        replacement = adapter.replacement(f"{linear.name}.weight")
        if self._tied_to and linear.name in (self._tied_to.name, "lm_head"):
            # A module that PEFT saves whole is a copy of its own, but the one under a LoRA layer stays shared.
            for module in (self._tied_to.name, "lm_head"):
                replacement = replacement or adapter.parts.get(module, {}).get("base_layer.weight")
            linear = self._tied_to
        if replacement is None:
            return self._base.weight(linear).data
        return adapter.files[replacement].T if linear.transposed else adapter.files[replacement]


def untied_head(adapter: Adapter, embedding: Linear) -> Linear | None:
    """The head that a tied model needs of its own, if the adapter changes either end."""
    if not adapter.parts.keys() & {embedding.name, "lm_head"}:
        return None
    if adapter.settings.get("ensure_weight_tying"):
        _refuse(adapter.path.with_name(ADAPTER_CONFIG), "has ensure_weight_tying = True")
    return replace(embedding, name="lm_head")
