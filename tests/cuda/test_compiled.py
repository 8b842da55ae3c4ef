"""What the built extension's machine code must look like on each of its targets."""

import importlib.util
import re
from functools import cache
from itertools import groupby

import pytest

from orbitquant.kernels.matrix import Format
from tests import pretend_gpu
from tests.cuda.binaries import disassemble, instructions, instructions_behind_weights, load_batches, resources
from tests.kernels.inputs import DENSE_FORMATS

EXTENSION = None if pretend_gpu.is_installed() else importlib.util.find_spec("orbitquant._cuda")
pytestmark = [
    pytest.mark.skipif(not EXTENSION, reason="the CUDA extension was not built; it needs nvcc"),
    pytest.mark.xdist_group("compiled"),  # So that each target is disassembled once.
]

RESERVED_SHARED_BYTES = 1024  # From sm_90 on, cuobjdump counts the driver's own share of each block.
GEMVS = {format: f"gemvILNS_6FormatE{format.value}" for format in DENSE_FORMATS}  # Parts of mangled names.
FUSED = "ELb1"
BYTES_IN_FLIGHT = 64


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
def code(target):
    """Gives the instructions of each kernel whose name holds the given part."""
    listings = disassemble(EXTENSION.origin, target)

    def kernels_named(part):
        kernels = [instructions(listing) for name, listing in listings.items() if part in name]
        assert kernels, f"no kernel is {part}"
        return kernels

    return kernels_named


def places(code, pattern):
    return [index for index, instruction in enumerate(code) if re.fullmatch(pattern, instruction.opcode)]


def test_no_kernel_spills_or_keeps_an_array_in_local_memory(usage):
    assert len(usage) >= 20
    assert [kernel for kernel, used in usage.items() if used["STACK"] or used["LOCAL"]] == []


def test_shared_memory_is_all_dynamic(usage):
    """So the planner's limit covers all of it: see test_the_planner_stays_within_the_least_shared_memory."""
    assert all(used["SHARED"] <= RESERVED_SHARED_BYTES for used in usage.values())


def test_a_block_leaves_half_the_registers_to_the_next_kernel(usage):
    for part, threads in (("gemv", 512), ("split_attention", 256), ("ordered_attention", 256)):
        assert max(used["REG"] for kernel, used in usage.items() if part in kernel) * threads <= 32768


@pytest.mark.parametrize("format", DENSE_FORMATS)
def test_weights_stream_in_the_widest_loads(code, format):
    """A lane has 16 bytes of a step, and 4 more of signs, or at 3 bits 12 in all."""
    expected = {"LDG.E.NA.64.CONSTANT" if format is Format.TRELLIS3 else "LDG.E.NA.128.CONSTANT"}
    if format in (Format.CODEBOOK5, Format.TRELLIS3):
        expected.add("LDG.E.NA.CONSTANT")
    for gemv in code(GEMVS[format]):
        assert {gemv[index].opcode for index in places(gemv, r"LDG.*\.NA.*")} == expected
        assert bool(places(gemv, r"IMMA\.16832\.S8\.S8")) == (format is not Format.BF16)


@pytest.mark.parametrize(
    ("format", "products", "most"),
    [(Format.CODEBOOK4, 2, 8), (Format.CODEBOOK5, 2, 14), (Format.TRELLIS4, 3, 11), (Format.TRELLIS3, 2, 10)],
)
def test_the_lookup_takes_few_instructions_for_8_weights(code, format, products, most):
    for gemv in code(GEMVS[format]):
        # A lane brings 16 weights to a product, and each weight goes through several: see products.cuh.
        weights = len(places(gemv, "IMMA.*")) * 16 // products
        assert 4 * weights / 8 <= instructions_behind_weights(gemv) <= most * weights / 8


def test_bf16_attention_has_64_bytes_in_flight_for_keys_values_and_the_merge(code):
    for kernel in code("split_attention"):
        batches = load_batches(kernel)
        # Only keys and values come in loads of 8 or 16 bytes.
        of_cache = [sum(size for size in batch if size >= 8) for batch in batches if max(batch) >= 8]
        assert len(of_cache) == 2 and min(of_cache) >= BYTES_IN_FLIGHT
        assert sum(batches[-1]) >= BYTES_IN_FLIGHT  # The merge is the kernel's last loop.


@pytest.mark.parametrize("part", [*(name + FUSED for name in GEMVS.values()), "rms_quant", "norm_and_quant"])
def test_a_row_is_read_64_bytes_at_a_time(code, part):
    assert all([16] * 4 in load_batches(kernel, skipping=".NA") for kernel in code(part))


@pytest.mark.parametrize("part", ["embed", "normalize", "kv_append", "score_tokens", "count_tokens", "draw_token"])
def test_no_kernel_reads_its_row_one_element_at_a_time(code, part):
    """Every batch of for_each_loaded() ends at the fence of pin_loads(), so none may have lost a load on the way."""
    for kernel in code(part):
        fences = places(kernel, r"MEMBAR\.ALL\.CTA")
        assert fences and all(len(load_batches(kernel[:fence])[-1]) >= 4 for fence in fences)


@pytest.mark.parametrize("format", Format)
def test_an_experts_weights_are_read_64_bytes_at_a_time(code, format):
    for kernel in code(f"multiply_expertsILNS_6FormatE{format.value}"):
        assert any(batch.count(16) >= 4 for batch in load_batches(kernel))


def test_a_recurrent_state_is_read_64_bytes_at_a_time(code):
    assert all(max(map(sum, load_batches(kernel))) >= BYTES_IN_FLIGHT for kernel in code("recur_step"))


def test_a_recurrent_prompt_takes_few_shuffles_a_row(code):
    """Its loop takes 4 rows from shared memory with no branch between them. Mamba-2 needs one dot product fewer."""
    for kernel in code("recur_prompt"):
        runs = (list(run) for _, run in groupby(kernel, lambda each: each.branches))
        loop = max(runs, key=lambda run: len(places(run, "SHFL.*")))
        assert len(places(loop, "SHFL.*")) in (4 * 15, 4 * 9) and not places(loop, "(MUFU|LDG).*")


def test_many_rows_by_bf16_weights_load_all_their_inputs_at_once(code):
    for kernel in code("multiply_float_rows"):
        assert [16] * 18 in load_batches(kernel)


def test_attention_never_reads_through_the_read_only_cache(code):
    """A read-only load may be moved ahead of the dependency wait, and attention reads what other kernels write."""
    assert not any(places(kernel, r"LDG.*CONSTANT") for kernel in code("_attention") + code("merge_segments"))


@pytest.mark.parametrize("schedule", ["ordered", "subwarp", "prompt"])
def test_int8_attention_takes_both_products_on_tensor_cores(code, schedule):
    for kernel in code(f"{schedule}_attention"):
        assert places(kernel, r"IMMA\.16832\.S8\.S8") and places(kernel, r"IMMA\.16832\.U8\.S8")
        assert not places(kernel, r"MUFU\.EX2")  # Its last bits would not be the CPU's.
        if schedule == "ordered":
            assert sum(batch.count(16) >= 8 for batch in load_batches(kernel)) >= 3  # Keys, and values twice.
        else:
            assert places(kernel, r"LDGSTS\.E\.BYPASS.*128")


def test_an_indexer_scores_and_gathers_on_tensor_cores_with_128_bytes_in_flight(code):
    for kernel in code("choose_blocks") + code("gathered_attention"):
        assert places(kernel, r"IMMA\.16832\.S8\.S8") and not places(kernel, r"LDG.*CONSTANT")
        assert any(batch.count(16) >= 8 for batch in load_batches(kernel))


def test_only_weights_are_read_ahead_of_the_dependency_wait(code, target):
    for kernel in code("gemv"):
        releases, waits = places(kernel, "PREEXIT"), places(kernel, "ACQBULK")
        assert bool(releases) == bool(waits) == (int(target[3:]) >= 90)
        if waits:
            # The first wait is taken only when another kernel chooses the tiles.
            first_weight, first_input = places(kernel, r"LDG\.E\.NA.*")[0], places(kernel, r"LDG\.E(\.64|\.128)?")[0]
            assert releases[0] < first_weight < waits[1] < first_input and waits[-1] < releases[-1]
