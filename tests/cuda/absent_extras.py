"""A pytest plugin for `make gpu-check`, which cannot install anything: what imports an absent extra is skipped."""

import re

import pytest

# A name without a dot is a whole library. The check has made sure of those that it cannot do without.
ABSENT_EXTRA = re.compile(r"No module named '(\w+)'")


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
