"""What makes a reply faster changes no bit of it, in each family that tests/tiny_models.py lists."""

import pytest

import orbitquant
from tests.engine.test_speculation import plant_drafts
from tests.engine.tools import drain, submit
from tests.tiny_models import FAMILIES, random_ids

ASK = dict(seed=1, max_new_tokens=12, ignore_eos=True, logprobs=0)
OPTIONS = dict(calibration="none", backend="native", device="cpu", threads=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_reuse_speculation_and_neighbours_change_no_bit(tiny, monkeypatch, family):
    folder = tiny(family, tokenizer=True)
    plain = orbitquant.load(folder, **OPTIONS, prompt_cache=False, speculation=False)
    model = orbitquant.load(folder, **OPTIONS)
    opening = random_ids(141)
    earlier_turn = [*opening, *model.generate(opening, **ASK).token_ids]
    prompts = [[*earlier_turn, 7, 8], random_ids(30, seed=1), random_ids(3, seed=2)]
    expected = [plain.generate(prompt, **ASK) for prompt in prompts]

    jobs = [submit(model, prompt, **ASK) for prompt in prompts]
    plant_drafts(monkeypatch, lambda job: expected[jobs.index(job)].token_ids, share_right=0.7)
    drain(model)

    results = [job.events[-1] for job in jobs]
    assert [result.logprobs for result in results] == [result.logprobs for result in expected]
    assert results[0].cached_tokens >= len(opening)
    assert max(shape.rows for shape in model.scheduler.decoder.recorded_steps) > len(prompts)
