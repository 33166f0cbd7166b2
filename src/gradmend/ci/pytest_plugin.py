"""The options of `pytest --gradmend`. pytest loads this at every start, so it imports nothing until asked."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradmend")
    group.addoption("--gradmend", action="store_true", help="watch each test's gradients, and fail it on a finding")
    group.addoption("--gradmend-format", choices=("text", "github"), help="github: also print annotations")
    group.addoption("--gradmend-sarif", metavar="FILE", help="write all findings to FILE as SARIF")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gradmend(ignore=[...]): causes and parameters that --gradmend leaves out")
    config.addinivalue_line("markers", "no_gradmend: --gradmend does not watch this test")
    if config.option.gradmend or config.option.gradmend_format or config.option.gradmend_sarif:
        from gradmend.ci.watched_tests import WatchedTests

        config.pluginmanager.register(WatchedTests(config))
