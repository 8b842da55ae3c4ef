"""A pytest plugin for `make gpu-check`, which cannot install anything: what imports an absent extra is skipped."""

import re

import pytest

ABSENT_EXTRA = re.compile(r"No module named '(fastapi|httpx2?|openai|pydantic|ray|soundfile|tiktoken|uvicorn)'")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and (absent := ABSENT_EXTRA.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {absent[1]}")
    return report
