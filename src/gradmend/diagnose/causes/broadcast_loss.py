"""A prediction and its target broadcast to a square."""

from gradmend.diagnose.causes._cause import Cause

CAUSE = Cause(
    name="broadcast-loss",
    summary="a prediction and its target broadcast to a square",
    what="a column and a row",
    label="every row meets every other row here",
    help="give both the same shape, with squeeze(-1) on the column or [:, None] on the row",
    explanation="""\
A model with one output gives the shape `(n, 1)`, and targets often have the shape `(n,)`. Their difference has the
shape `(n, n)`: each prediction is compared with every target, and the best that the model can do is to predict their
mean. The loss falls a little and then stalls. Pairwise losses make such a square on purpose, and are not reported.""",
    errors=(
        "UserWarning: Using a target size (torch.Size([32])) that is different to the input size (torch.Size([32, 1]))",
    ),
    broken="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(30):
    optimizer.zero_grad()
    (net(x) - y).square().mean().backward()
    optimizer.step()
""",
    mended="""\
import torch

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(30):
    optimizer.zero_grad()
    (net(x).squeeze(-1) - y).square().mean().backward()
    optimizer.step()
""",
    headline="{what} on the way to the loss",
)
