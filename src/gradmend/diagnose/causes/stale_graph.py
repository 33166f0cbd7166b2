"""The loss reaches into a graph that an earlier backward pass freed."""

from gradmend.diagnose.causes._cause import Cause

CAUSE = Cause(
    name="stale-graph",
    summary="the loss reaches into a graph that an earlier backward pass freed",
    what="this value",
    label="kept past its backward pass",
    help="detach() a value that is carried into the next step, or compute it again in each step",
    explanation="""\
A backward pass frees the graph that it went through. A value that lives on still points into that graph: a recurrent
state, a running total of losses, or features that were computed once before the loop. Detach what is carried over,
and compute again what should train. For two losses of one forward pass, add them and differentiate once.
`retain_graph=True` is rarely the answer: the graph then grows at every step. A TensorFlow tape is freed likewise.""",
    errors=(
        "RuntimeError: Trying to backward through the graph a second time",
        "RuntimeError: A non-persistent GradientTape can only be used to compute one set of gradients (or jacobians)",
    ),
    broken="""\
import torch

cell = torch.nn.RNNCell(1, 4)
state = torch.zeros(1, 4)
for value in torch.ones(3, 1, 1):
    state = cell(value, state)
    state.sum().backward()
""",
    mended="""\
import torch

cell = torch.nn.RNNCell(1, 4)
state = torch.zeros(1, 4)
for value in torch.ones(3, 1, 1):
    state = cell(value, state.detach())
    state.sum().backward()
""",
    headline="{what} belongs to a graph that an earlier backward pass has freed",
)
