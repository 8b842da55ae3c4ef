import pytest

from orbitquant.runtime.engine.draft_record import DraftingTimes
from orbitquant.runtime.engine.step_times import StepTimes


@pytest.fixture
def free_rows(monkeypatch):
    """The speculator finds that rows and drafts cost nothing, whatever the clock says."""
    monkeypatch.setattr(StepTimes, "seconds", lambda *_: 1.0)
    monkeypatch.setattr(StepTimes, "is_empty", False)
    monkeypatch.setattr(DraftingTimes, "seconds", lambda *_: 0.0)
