"""Loss and gradient grow from step to step."""

from gradmend.diagnose.causes._cause import Cause

CAUSE = Cause(
    name="exploding",
    summary="loss and gradient grow from step to step",
    what="the loss grows",
    label="each step overshoots",
    help="lower the learning rate tenfold until the loss falls; scaling the inputs or clipping the gradient also helps",
    explanation="""\
When the rate is too high for the curvature of the loss, each step lands further from the minimum than the last. The
loss grows by a factor at every step, until something overflows and everything is NaN. The op that overflowed is not
at fault, so the finding names the line that sets the rate. Inputs or targets in the thousands have the same effect.""",
    errors=(
        "loss: inf",
        "loss: nan",
    ),
    broken="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=5.0)
for step in range(30):
    optimizer.zero_grad()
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
    headline="{what}: training diverges",
)
