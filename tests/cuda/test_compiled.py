"""What the built extension's machine code must look like on each of its targets."""

import importlib.util
import re
from functools import cache

import pytest

from orbitquant.kernels.matrix import Format
from tests.cuda.binaries import instructions, resources

EXTENSION = importlib.util.find_spec("orbitquant._cuda")
pytestmark = pytest.mark.skipif(not EXTENSION, reason="the CUDA extension was not built; it needs nvcc")

RESERVED_SHARED_BYTES = 1024  # From sm_90 on, cuobjdump counts the driver's own share of each block.
GEMVS = {format: f"gemvILNS_6FormatE{format.value}" for format in Format}  # Parts of mangled names.
ATTENTION = "ExactQueriesIaLi4"


@cache
def all_usage():
    return resources(EXTENSION.origin)


@pytest.fixture(scope="module", params=["sm_80", "sm_86", "sm_89", "sm_90", "sm_120"])
def target(request):
    if request.param not in {target for target, _ in all_usage()}:
        pytest.skip(f"ORBITQUANT_CUDA_ARCHS left {request.param} out")
    return request.param


@pytest.fixture(scope="module")
def usage(target):
    return {kernel: used for (its_target, kernel), used in all_usage().items() if its_target == target}


@pytest.fixture(scope="module")
def code(target, usage):
    """The opcodes of the GEMVs and of the widest attention kernel, by the parts of their names."""
    names = {part: next(name for name in usage if part in name) for part in [*GEMVS.values(), ATTENTION]}
    opcodes = instructions(EXTENSION.origin, target, names.values())
    return {part: opcodes[name] for part, name in names.items()}


def places(opcodes, pattern):
    return [index for index, opcode in enumerate(opcodes) if re.fullmatch(pattern, opcode)]


def test_no_kernel_spills_or_keeps_an_array_in_local_memory(usage):
    assert len(usage) >= 20
    assert [kernel for kernel, used in usage.items() if used["STACK"] or used["LOCAL"]] == []


def test_shared_memory_is_all_dynamic(usage):
    """So the planner's limit covers all of it: see test_the_planner_stays_within_the_least_shared_memory."""
    assert all(used["SHARED"] <= RESERVED_SHARED_BYTES for used in usage.values())


def test_a_block_leaves_half_the_registers_to_the_next_kernel(usage):
    for part, threads in (("gemv", 512), ("split_attention", 256)):
        assert max(used["REG"] for kernel, used in usage.items() if part in kernel) * threads <= 32768


@pytest.mark.parametrize("format", Format)
def test_weights_stream_in_16_byte_loads(code, format):
    opcodes = code[GEMVS[format]]
    streaming = {opcode for opcode in opcodes if opcode.startswith("LDG") and ".NA" in opcode}
    assert streaming == {"LDG.E.NA.128.CONSTANT"}
    assert bool(places(opcodes, r"IMMA\.16832\.S8\.S8")) == (format is not Format.BF16)


def test_keys_come_in_16_byte_loads_and_never_through_the_read_only_cache(code):
    """A read-only load may be moved ahead of the dependency wait, and attention reads what other kernels write."""
    assert places(code[ATTENTION], r"LDG\.E\.128") and not places(code[ATTENTION], r"LDG.*CONSTANT")


def test_only_weights_are_read_ahead_of_the_dependency_wait(code, target):
    for part, opcodes in code.items():
        release, waits = places(opcodes, "PREEXIT"), places(opcodes, "ACQBULK")
        assert bool(release) == bool(waits) == (int(target[3:]) >= 90)
        if waits and part != ATTENTION:
            # The first wait is taken only when another kernel chooses the tiles.
            first_weight, first_input = places(opcodes, r"LDG\.E\.NA.*")[0], places(opcodes, r"LDG\.E|LD\.E.*")[0]
            assert release[0] < first_weight < waits[1] < first_input
