"""Gradients pile up across optimizer steps."""

from gradmend.diagnose.causes._cause import Cause

CAUSE = Cause(
    name="not-cleared",
    summary="gradients pile up across optimizer steps",
    what="the gradient is never cleared",
    label="this applies every earlier gradient again",
    help="call optimizer.zero_grad() after each step",
    explanation="""\
`backward()` adds to `.grad`. Unless that is cleared after a step, the next step applies the sum of all gradients so
far, and the loss swings or diverges. Adding up several backward passes before one step is sound, and is not reported.
TensorFlow and JAX return a new gradient each time.""",
    errors=(),
    broken="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(30):
    (net(x) - y).square().mean().backward()
    optimizer.step()
""",
    mended="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(30):
    optimizer.zero_grad()
    (net(x) - y).square().mean().backward()
    optimizer.step()
""",
    headline="{what}, so it piles up in {whom} from step to step",
)
