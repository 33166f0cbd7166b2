"""The gradient shrinks by many orders of magnitude through the layers."""

from gradmend.diagnose.causes._cause import Cause

CAUSE = Cause(
    name="vanishing",
    summary="the gradient shrinks by many orders of magnitude through the layers",
    what="the gradient shrinks",
    label="most of it is lost here",
    help="use ReLU or GELU with a matching initialisation, and add skip connections or normalisation",
    explanation="""\
Each layer multiplies the gradient by its slope, and a sigmoid's is at most 1/4. After a dozen of them, or after one
that is deep in saturation, the first layers get too little to move. This is reported only if they do stay still: an
optimizer such as Adam can make up for a small gradient.""",
    errors=(),
    broken="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
layers = [layer for _ in range(12) for layer in (torch.nn.Linear(4, 4), torch.nn.Sigmoid())]
net = torch.nn.Sequential(*layers, torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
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
layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(12))
optimizer = torch.optim.SGD(layers.parameters(), lr=0.001)
for step in range(30):
    hidden = x
    for layer in layers:
        hidden = hidden + layer(hidden).tanh()
    optimizer.zero_grad()
    (hidden[:, :1] - y).square().mean().backward()
    optimizer.step()
""",
    headline="{what} on its way to {whom}",
)
