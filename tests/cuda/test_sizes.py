"""Sizes at which the CUDA kernels change strategy, and which the contract tests do not reach."""

import pytest
import torch

from orbitquant.kernels.candidates import Candidates
from orbitquant.kernels.cpu import CpuBackend
from orbitquant.kernels.embed import Embed
from orbitquant.kernels.feedback_rounding import FeedbackRounding
from orbitquant.kernels.matmul import Matmul
from orbitquant.kernels.matrix import Format
from orbitquant.method.codebook import Codebook
from orbitquant.method.rotation import Rotation
from orbitquant.method.weights import Basis
from tests.backends import relative_error, run, run_beside_oracle
from tests.cuda.layer import quantization
from tests.kernels.inputs import DENSE_FORMATS, make_rows, make_scoring, random_activations, random_weight
from tests.kernels.test_experts import route
from tests.kernels.test_matmul import EXACT_FORMATS, product
from tests.kernels.test_sampling import sampling


@pytest.mark.parametrize("format", DENSE_FORMATS)
@pytest.mark.parametrize(("outputs", "width"), [(2100, 576), (9000, 288), (16500, 128), (48, 8256)])
def test_teams_of_every_size_and_long_streams(kernels, format, outputs, width):
    [(result, expected)] = run_beside_oracle(kernels, product(format, 3, outputs, width))
    assert torch.equal(result, expected) if format in EXACT_FORMATS else relative_error(result, expected) < 1e-5


def test_a_head_of_50257_rows_skips_the_tiles_that_nobody_wants(kernels):
    wanted = (torch.rand(2, 3142, generator=torch.Generator().manual_seed(0)) < 0.03).to(torch.uint8)
    wanted[1, -1] = 1

    def build(backend):
        weight, out = backend.matrix(random_weight(Format.INT8, 50257, 320)), torch.zeros(2, 50257).to(backend.device)
        x = random_activations(Format.INT8, 2, 320, backend.device)
        return [Matmul(x, weight, out, wanted_tiles=wanted.to(backend.device))], [out]

    [(result, expected)] = run_beside_oracle(kernels, build)
    assert torch.equal(result, expected * wanted.amax(dim=0).repeat_interleave(16)[:50257])


@pytest.mark.parametrize("width", [4096, 14336, 16384, 21504, 32768])
def test_rows_as_wide_as_shared_memory_and_wider(kernels, width):
    def build(backend):
        x = torch.empty(5, width, device=backend.device)
        quant, table = quantization(x), backend.matrix(random_weight(Format.INT8, 20, width))
        rows = make_rows(backend.device, token=[19, 0, 3, 99, 8], active=[1, 1, 1, 0, 1])
        return [Embed(rows, table, quant.mixing, x), quant], [x, quant.out.values, quant.out.scales]

    embedded, values, scales = run_beside_oracle(kernels, build)
    assert torch.equal(*embedded) and torch.equal(*values)
    torch.testing.assert_close(*scales, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "shape",
    [lambda x: 3 * x, lambda x: x.round(), lambda x: 20 + x / 1000, lambda x: 200 * x],
    ids=["spread", "many ties", "one bucket", "few in reach"],
)
def test_the_sampler_cuts_exactly(kernels, shape):
    logits = shape(torch.randn(4, 9000, generator=torch.Generator().manual_seed(0)))
    settings = [dict(top_k=700), dict(top_p=0.6), dict(top_k=3000, top_p=0.3), dict(top_p=0.01, least_kept=50)]
    # With this noise the worst token that stays wins, unless it has no probability to speak of.
    rank = logits[0].argsort().argsort()
    noise = torch.exp(-80 + rank / 60)
    for build in (sampling(logits[:1].repeat(4, 1), settings, noise=noise), sampling(logits, settings, steps=2)):
        assert all(torch.equal(*pair) for pair in run_beside_oracle(kernels, build))


@pytest.mark.parametrize(("rows", "experts", "chosen"), [(9, 1, 1), (300, 128, 8), (137, 1024, 32)])
def test_routing_sorts_the_slots_of_many_blocks(kernels, rows, experts, chosen):
    def build(backend):
        op = route(torch.randn(rows, experts) + 2 * torch.randn(experts), chosen, backend.device)
        return [op, op], [op.routing.choices, op.routing.slots, op.routing.groups]

    assert all(torch.equal(*pair) for pair in run_beside_oracle(kernels, build))


@pytest.mark.parametrize(("rows", "width", "group"), [(40, 448, 224), (4, 16896, 66)], ids=["panels", "scratch memory"])
def test_error_feedback_in_long_groups_and_wide_rows(kernels, rows, width, group):
    def build(backend):
        weights = torch.randn(rows, width).to(backend.device)
        factors = torch.randn(width // group, group, group).tril(-1) / 16 + torch.eye(group)
        sequence = torch.cat([begin + torch.randperm(group) for begin in range(0, width, group)]).int()
        tables = sequence.to(backend.device), factors.flatten(0, 1).to(backend.device)
        op = FeedbackRounding(weights, Basis(Rotation.draw(width)), Codebook.solve(width), *tables, (1.3, 1.0))
        return [op], [op.codes, op.scales, weights]

    # The CPU kernel stands in for the torch reference, which takes several calls for each column.
    (codes, expected_codes), scales, weights = zip(run(kernels, build), run(CpuBackend(threads=1), build), strict=True)
    # A value that lies on a boundary may fall either way, and then changes the rest of its group.
    assert (codes == expected_codes).float().mean() > 0.99
    assert torch.equal(*scales) and relative_error(*weights) < 0.02


def test_a_vocabulary_of_262144(kernels):
    logits = 3 * torch.randn(1, 262144, generator=torch.Generator().manual_seed(0))
    settings = [dict(top_k=40, top_p=0.95, repetition_penalty=1.3, history=logits[0].topk(9).indices.tolist())]

    def choose(backend):
        device = backend.device
        x, wanted = random_activations(Format.INT8, 1, 64, device), torch.empty(1, 16384, dtype=torch.uint8).to(device)
        scoring = make_scoring(logits, settings, device)
        return [Candidates(scoring, x, torch.zeros(64).to(device), wanted, 256)], [wanted]

    for build in (choose, sampling(logits, settings)):
        assert all(torch.equal(*pair) for pair in run_beside_oracle(kernels, build))
