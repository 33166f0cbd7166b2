"""Gradients pile up across optimizer steps."""

from collections import Counter

from gradmend.diagnose.causes._cause import Cause
from gradmend.diagnose.flow import Cut
from gradmend.diagnose.history import Blame, History, Watcher
from gradmend.diagnose.recorder import Request

_PATIENCE = 2  # updates


class _Piles(Watcher):
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def see(self, history: History, request: Request) -> Blame | None:
        self._counts.update(request.sources[index].name for index in request.carried)
        names = [name for name, count in self._counts.items() if count >= _PATIENCE]
        if not names:
            return None
        if request.optimizer is not None:
            return Blame(Cut("not-cleared", "step", request.stack, facts={"kind": "optimizer"}), names)
        label, advice = "this adds to every earlier gradient", "set each .grad to None after the update"
        return Blame(Cut("not-cleared", "backward", request.stack, "", label, advice, facts={"kind": "by-hand"}), names)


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
    watcher=_Piles,
    leads_to=("exploding", "non-finite", "flat-region"),
)
