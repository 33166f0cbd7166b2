import pytest

import gradmend
from gradmend.compiler.backends.cpu import program
from gradmend.compiler.errors import NotDifferentiableError, Unsupported
from gradmend.compiler.frontend.tracing import driver
from gradmend.compiler.ir.verifier import verify
from tests.compiler.oracle import ROUTES


@pytest.fixture(params=[None, *ROUTES])
def route(request):
    return request.param


@pytest.fixture
def mend(route):
    """`differentiable` on one route. A test is skipped where a compiled route that it forces declines the code."""

    def mended(function):
        op = gradmend.differentiable(function, route=route)

        def call(*args, **kwargs):
            try:
                return op(*args, **kwargs)
            except (Unsupported, NotDifferentiableError) as refusal:
                if route in ("tensor", "native"):
                    pytest.skip(f"declined: {refusal}")
                raise

        return call

    return mended


@pytest.fixture(autouse=True)
def verified_graphs(monkeypatch):
    def verifying(function):
        def checked(graph, *more):
            verify(graph)
            return function(graph, *more)

        return checked

    monkeypatch.setattr(driver, "seal", verifying(driver.seal))
    monkeypatch.setattr(program, "Interface", verifying(program.Interface))
