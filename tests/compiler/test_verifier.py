import pytest

from gradmend.compiler.ir.graph import Graph, Loop, Op, Value
from gradmend.compiler.ir.types import FLOAT32, FLOAT64, INT
from gradmend.compiler.ir.verifier import verify

X, WIDE, Y = Value((3,), FLOAT32), Value((3,), FLOAT64), Value((3,), FLOAT32)
SINE = Op("sin", (X,), (Y,), {})
BROKEN = {
    "not defined": [Loop(Value((), INT), 2, [SINE]), Op("cos", (Y,), (Value((3,), FLOAT32),), {})],
    "defined twice": [SINE, SINE],
    "mixes precisions": [Op("add", (WIDE, X), (Y,), {})],
    "wrong results": [Op("sin", (WIDE,), (Y,), {})],
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_graph_is_caught(fault):
    with pytest.raises(AssertionError, match=fault):
        verify(Graph(inputs=[X, WIDE], body=BROKEN[fault], outputs=[Y]))
