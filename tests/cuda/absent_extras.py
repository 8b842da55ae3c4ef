"""A pytest plugin for `make gpu-check`, which cannot install anything: what imports an absent extra is skipped."""

import re

import pytest

_LIBRARIES = (
    "fastapi httpx2? jsonschema llguidance openai prometheus_client prompt_toolkit pydantic "
    "ray soundfile tiktoken uvicorn"
)
ABSENT_EXTRA = re.compile(f"No module named '({_LIBRARIES.replace(' ', '|')})'")


def _skipped_if_absent(report, node):
    if report.failed and (absent := ABSENT_EXTRA.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {absent[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipped_if_absent((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skipped_if_absent((yield), item)
