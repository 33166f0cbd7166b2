"""Gradients are computed and the weights do not move."""

from gradmend.diagnose.causes._cause import Cause

CAUSE = Cause(
    name="not-updated",
    summary="gradients are computed and the weights do not move",
    what="no update is applied",
    label="the weights stay as they were",
    help="apply the gradients after each backward pass, and keep the result",
    explanation="""\
The optimizer never steps, or steps on gradients that were just cleared. In JAX the new parameters are returned and
dropped. The rate is zero, or a schedule that was meant for epochs is stepped at every batch. Or each update is smaller
than the gap between two `bfloat16` numbers, and is rounded away. There is no error. Gradients that are taken for
their own sake, as for a saliency map, are not reported.""",
    errors=(),
    broken="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(30):
    optimizer.zero_grad()
    (net(x) - y).square().mean().backward()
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
    headline="{what}, so training leaves {whom} unchanged",
)
