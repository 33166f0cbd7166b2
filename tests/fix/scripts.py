"""Short broken scripts of the kinds that people report, each with a line of the patch that a maintainer would write."""

import textwrap

_TORCH = """
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
labels = x[:, :3].argmax(1)
mse = nn.MSELoss()
"""
_NET = """
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.02)
"""
_JAX = """
import jax
import jax.numpy as jnp

x = jax.random.normal(jax.random.key(0), (16, 3))
y = x.sum(1)
params = {"w": jnp.full(3, 0.1)}
"""


def script(*parts):
    return "".join(map(textwrap.dedent, parts))


def trained(body, setup=_NET):
    """The usual loop around the lines that compute `loss`."""
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    loop = f"for step in range(30):\n{lines}\n    opt.zero_grad()\n    loss.backward()\n    opt.step()\n"
    return script(_TORCH, setup, loop)


def with_module(set_up, forward):
    set_up, forward = (textwrap.indent(lines, " " * 8) for lines in (set_up, forward))
    methods = f"    def __init__(self):\n        super().__init__()\n{set_up}\n\n    def forward(self, x):\n{forward}\n"
    made = "net = Net()\nopt = torch.optim.SGD(net.parameters(), lr=0.02)\n"
    return trained("loss = mse(net(x), y)", f"class Net(nn.Module):\n{methods}\n\n{made}")


def with_rule(backward):
    rule = f"""
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(z)
            return z - z**3 / 9

        @staticmethod
        def backward(ctx, upstream):
            (z,) = ctx.saved_tensors
            return {backward}  # <- bad-custom-gradient
    """
    return trained("loss = mse(Cube.apply(net(x)), y)", script(_NET, rule))


TORCH = {
    "augmented assignment": (
        trained("h = net(x).exp()\nh -= 0.5 * y  # <- overwritten\nloss = mse(h, y)"),
        "h = h - 0.5 * y",
    ),
    "in-place method": (
        trained("h = net(x).sigmoid()\nh.mul_(3)  # <- overwritten\nloss = mse(h, y)"),
        "h = h.mul(3)",
    ),
    "masked write": (
        trained("h = net(x).tanh()\nh[h < -0.5] = 0  # <- overwritten\nloss = mse(h, y)"),
        "h = h.clone()",
    ),
    "recurrence in a buffer": (
        trained("""
        h = torch.zeros(32, 3)
        h[:, 0] = net(x)[:, 0]
        for i in range(1, 3):
            h[:, i] = h[:, i - 1].sin()  # <- overwritten
        loss = mse(h[:, 2:], y)
        """),
        "h[:, i] = h[:, i - 1].clone().sin()",
    ),
    "inplace flag": (
        trained(
            "loss = mse(net(x), y)",
            """
            net = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid(), nn.Dropout(0.1, inplace=True))  # <- overwritten
            opt = torch.optim.SGD(net.parameters(), lr=0.02)
            """,
        ),
        "nn.Dropout(0.1))",
    ),
    "a step for each of two losses": (
        script(
            _TORCH,
            """
            actor, critic = nn.Linear(4, 1), nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
            actor_opt = torch.optim.SGD(actor.parameters(), 0.02)
            critic_opt = torch.optim.SGD(critic.parameters(), 0.02)
            for step in range(30):
                critic_loss = mse(critic(x[:, :1]), y)
                actor_loss = -critic(actor(x)).mean()
                critic_opt.zero_grad()
                critic_loss.backward()
                critic_opt.step()  # <- overwritten
                actor_opt.zero_grad()
                actor_loss.backward()
                actor_opt.step()
            """,
        ),
        "critic_loss.backward(inputs=list(critic.parameters()))",
    ),
    "state of an LSTM": (
        trained(
            "out, hidden = lstm(x[:, None], hidden)  # <- stale-graph\nloss = mse(out[:, 0, :1], y)",
            "lstm, hidden = nn.LSTM(4, 3), None\nopt = torch.optim.SGD(lstm.parameters(), 0.02)\n",
        ),
        "hidden = tuple(part.detach() for part in hidden)",
    ),
    "state kept with retain_graph": (
        trained(
            "state = cell(x, state)\nloss = mse(state[:, :1], y)",
            "cell, state = nn.RNNCell(4, 3), torch.ones(32, 3)\nopt = torch.optim.SGD(cell.parameters(), 0.02)\n",
        )
        .replace("backward()", "backward(retain_graph=True)")
        .replace("opt.step()", "opt.step()  # <- overwritten"),
        "state = state.detach()",
    ),
    "computed before the loop": (
        trained("loss = mse(out, y)", _NET + "out = net(x)  # <- stale-graph\n"),
        "    out = net(x)",
    ),
    "features of a model that is not trained": (
        trained(
            "loss = mse(net(features), y)", _NET + "base = nn.Linear(4, 4)\nfeatures = base(x)  # <- stale-graph\n"
        ),
        "features = base(x).detach()",
    ),
    "a total that is never reset": (
        trained(
            "for rows in (slice(16), slice(16, 32)):\n    loss += mse(net(x[rows]), y[rows])  # <- stale-graph",
            _NET + "loss = 0\n",
        ),
        "    loss = 0",
    ),
    "a critic without detach": (
        script(
            _TORCH,
            """
            maker, critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1)
            maker_opt = torch.optim.SGD(maker.parameters(), 0.02)
            critic_opt = torch.optim.SGD(critic.parameters(), 0.02)
            for step in range(30):
                fake = maker(torch.randn(32, 4))  # <- stale-graph
                critic_opt.zero_grad()
                critic_loss = critic(fake).square().mean() + (critic(x) - 1).square().mean()
                critic_loss.backward()
                critic_opt.step()
                maker_opt.zero_grad()
                (critic(fake) - 1).square().mean().backward()
                maker_opt.step()
            """,
        ),
        "critic(fake.detach())",
    ),
    "two backward passes": (
        trained("out = net(x)  # <- stale-graph\nloss = mse(out, y)").replace(
            "    opt.step()", "    out.abs().mean().backward()\n    opt.step()"
        ),
        "loss.backward(retain_graph=True)",
    ),
    "no step": (
        trained("loss = mse(net(x), y)  # <- not-updated").replace("    opt.step()\n", ""),
        "opt.step()",
    ),
    "step without brackets": (
        trained("loss = mse(net(x), y)  # <- not-updated").replace("opt.step()", "opt.step"),
        "opt.step()",
    ),
    "cleared before the step": (
        trained("loss = mse(net(x), y)  # <- not-updated").replace(
            "opt.zero_grad()\n    loss.backward()", "loss.backward()\n    opt.zero_grad()"
        ),
        "opt.step()\n    opt.zero_grad()",
    ),
    "the model is made again": (
        trained("loss = mse(net(x), y)", _NET + "net = nn.Linear(4, 1)  # <- not-updated\n"),
        "net = nn.Linear(4, 1)\nopt = ",
    ),
    "schedule at every batch": (
        script(
            _TORCH,
            _NET,
            """
            schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.1)
            for epoch in range(2):
                for rows in torch.arange(32).split(1):
                    opt.zero_grad()
                    mse(net(x[rows]), y[rows]).backward()
                    opt.step()
                    schedule.step()  # <- not-updated
            """,
        ),
        "opt.step()\n    schedule.step()",
    ),
    "an update by hand that makes a new tensor": (
        script(
            _TORCH,
            """
            w = torch.zeros(4, 1, requires_grad=True)
            for step in range(30):
                mse(x @ w, y).backward()
                w = w - 0.1 * w.grad  # <- not-watched
            """,
        ),
        "with torch.no_grad():\n        w -= 0.1 * w.grad\n        w.grad = None",
    ),
    "never cleared": (
        trained("loss = mse(net(x), y)  # <- not-cleared").replace("    opt.zero_grad()\n", ""),
        "opt.zero_grad()\n    loss.backward()",
    ),
    "never cleared, with accumulation": (
        trained("loss = mse(net(x), y)  # <- not-cleared")
        .replace("    opt.zero_grad()\n", "")
        .replace("opt.step()", "if step % 2:\n        opt.step()"),
        "        opt.step()\n        opt.zero_grad()",
    ),
    "a column and a row": (
        trained("loss = mse(net(x), y[:, 0])  # <- broadcast-loss"),
        "mse(net(x).squeeze(-1), y[:, 0])",
    ),
    "a rate that is too high": (
        trained("loss = mse(net(x), y)  # <- exploding", "RATE = 2.0\n" + _NET.replace("0.02", "RATE")),
        "RATE = 0.",
    ),
    "no upstream gradient": (with_rule("1 - z**2 / 3"), "return upstream * (1 - z**2 / 3)"),
    "the wrong sign": (with_rule("-upstream * (1 - z**2 / 3)"), "return upstream * (1 - z**2 / 3)"),
    "a wrong formula": (with_rule("upstream * (1 - z**3)"), "def cube(z):\n    return z - z**3 / 9\n"),
    "a sample": (
        trained("""
        mean = net(x)
        code = torch.distributions.Normal(mean, 0.1).sample()  # <- discrete-op
        loss = mse(code, y) + 0.01 * mean.square().mean()
        """),
        "rsample()",
    ),
    "the classes from max": (
        trained(
            """
            _, picked = torch.max(net(x), 1)  # <- discrete-op
            loss = mse(picked.float(), labels.float())
            """,
            _NET.replace("8, 1", "8, 3").replace("0.02", "0.3"),
        ),
        "30):\n    loss = nn.functional.cross_entropy(net(x), labels)",
    ),
    "rounded probabilities": (
        trained("""
        chance = net(x).sigmoid()
        guess = (chance > 0.5).float()  # <- discrete-op
        loss = nn.functional.binary_cross_entropy(guess, (y > 0).float())
        """),
        "binary_cross_entropy(chance, ",
    ),
    "a sum over a mask": (
        trained("loss = y.abs()[net(x) < 0].sum()  # <- discrete-op"),
        "(y.abs() * gradmend.surrogates.threshold(0, net(x))).sum()",
    ),
    "a scaled start value": (
        script(
            _TORCH,
            """
            w = torch.randn(4, 1, requires_grad=True) * 0.01  # <- not-watched
            mse(x @ w, y).backward()
            print(w.grad)
            """,
        ),
        "w = (torch.randn(4, 1) * 0.01).requires_grad_()",
    ),
    "a reentrant checkpoint": (
        trained(
            "loss = mse(checkpoint(net, x, use_reentrant=True), y)  # <- outside-tape",
            "from torch.utils.checkpoint import checkpoint\n" + _NET,
        ),
        "use_reentrant=False",
    ),
    "a step that validation shares": (
        script(
            _TORCH,
            _NET,
            """
            def run(rows):
                loss = mse(net(x[rows]), y[rows])
                opt.zero_grad()
                loss.backward()
                opt.step()


            for step in range(30):
                run(slice(24))
                with torch.no_grad():
                    run(slice(24, 32))  # <- outside-tape
            """,
        ),
        "if torch.is_grad_enabled():\n        opt.zero_grad()",
    ),
    "missing targets": (
        trained("loss = (net(x) - y).square()[~y.isnan()].mean()  # <- non-finite", _NET + "y[3] = np.nan\n"),
        "net(x) - torch.nan_to_num(y)",
    ),
    "a dropped layer": (
        trained(
            "loss = mse(net(x), y)",
            """
            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 1)

                def forward(self, x):
                    out = torch.relu(self.first(x))  # <- unused
                    out = self.last(x)
                    return out


            net = Net()
            opt = torch.optim.SGD(net.parameters(), lr=0.02)
            """,
        ),
        "out = self.last(out)",
    ),
    "a forward that reads its parameter and loops in NumPy": (
        trained(
            "loss = mse(net(x), y)",
            """
            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.w = nn.Parameter(torch.ones(4))

                def forward(self, x):
                    h = (x * self.w).detach().numpy()  # <- left-framework
                    out = np.zeros((len(h), 1), "float32")
                    for i in range(len(h)):
                        out[i] = np.median(h[i])
                    return torch.tensor(out, requires_grad=True)


            net = Net()
            opt = torch.optim.SGD(net.parameters(), lr=0.02)
            """,
        ),
        "@gradmend.differentiable\n    def forward",
    ),
    "a gradient penalty without a graph": (
        trained("""
        points = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(net(points).sum(), points)  # <- outside-tape
        loss = mse(net(x), y) + slope.square().mean()
        """),
        "points, create_graph=True)",
    ),
    "an input without the flag": (
        script(
            _TORCH,
            _NET,
            """
            points = x[:4]
            print(torch.autograd.grad(net(points).sum(), points))  # <- not-watched
            """,
        ),
        "points.requires_grad_()",
    ),
    "a softmax over one output": (
        trained("chance = net(x).softmax(1)  # <- flat-region\nloss = mse(chance, (y > 0).float())"),
        "torch.sigmoid(net(x))",
    ),
    "a table of costs": (
        trained(
            "picked = net(x).argmax(1)  # <- discrete-op\nloss = costs[labels, picked].mean()",
            _NET.replace("8, 1", "8, 3") + "costs = 1 - torch.eye(3)\n",
        ),
        "soft_lookup(lambda position: costs[labels, position], picked, ",
    ),
    "computed as the module is made": (
        with_module(
            "self.w = nn.Parameter(torch.ones(4, 1))\nself.half_w = self.w * 0.5  # <- stale-graph",
            "return x @ self.half_w",
        ),
        "x):\n        self.half_w = self.w * 0.5",
    ),
    "a layer that forward makes": (
        with_module(
            "self.body = nn.Linear(4, 8)", "head = nn.Linear(8, 1)  # <- not-watched\nreturn head(self.body(x))"
        ),
        "return self.head(self.body(x))",
    ),
    "no backward pass": (
        trained("loss = mse(net(x), y)  # <- unused").replace("    loss.backward()\n", ""),
        "loss.backward()\n    opt.step()",
    ),
    "a warm-up that is never stepped": (
        trained(
            "loss = mse(net(x), y)",
            _NET + "warm_up = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: min(n / 5, 1))  # <- not-updated\n",
        ),
        "warm_up.step()",
    ),
    "a flag pasted on to copied numbers": (
        trained("""
        out = torch.FloatTensor([net(row)[0].item() for row in x])  # <- left-framework
        out.requires_grad = True
        loss = mse(out, y[:, 0])
        """),
        "for row in x])\n    loss",
    ),
    "one minus the accuracy": (
        trained(
            "scores = net(x)\nloss = 1 - (scores.argmax(1) == labels).float().mean()  # <- discrete-op",
            _NET.replace("8, 1", "8, 3").replace("0.02", "0.3"),
        ),
        "loss = nn.functional.cross_entropy(scores, labels)",
    ),
    "layers that cast their input only where they have to": (
        with_module(
            "self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 1)])",
            "for layer in self.layers:\n"
            "    x = layer(x if x.dtype == layer.weight.dtype else x.to(layer.weight.dtype))\n"
            "return x.data  # <- stop-gradient",
        ),
        "return x\n",
    ),
    "two cuts in one loss": (
        trained("""
        out = net(x)
        fit = torch.tensor([mse(out, y)], requires_grad=True).sum()  # <- left-framework
        size = torch.tensor([out.abs().mean()], requires_grad=True).sum()
        loss = fit + 0.001 * size
        """),
        "torch.stack([",
    ),
}

_LOSS = """
def loss_of(params):
    return jnp.mean((x @ params["w"] - y) ** 2)
"""
_STEP = """
@jax.jit
def step(params):
    loss, grads = jax.value_and_grad(loss_of)(params)
    new_params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
    return new_params, loss
"""
_LOOP = "for _ in range(30):\n    params, loss = step(params)\n"

JAX = {
    "a loss that reads the outer weights": (
        script(_JAX, _LOSS.replace("(params):", "(weights):  # <- unused"), "print(jax.grad(loss_of)(params))\n"),
        'x @ weights["w"]',
    ),
    "a result that is dropped": (
        script(_JAX, _LOSS, _STEP, "for _ in range(30):\n    step(params)  # <- not-updated\n"),
        "params, _ = step(params)",
    ),
    "a result under another name": (
        script(_JAX, _LOSS, _STEP, "for _ in range(30):\n    new, loss = step(params)  # <- not-updated\n"),
        "params, loss = step(params)",
    ),
    "the old weights are returned": (
        script(_JAX, _LOSS, _STEP.replace("return new_params, loss", "return params, loss  # <- not-updated"), _LOOP),
        "return new_params, loss",
    ),
    "a column and a row": (
        script(_JAX, _LOSS.replace('["w"] - y) ** 2)', '["w"][:, None] - y) ** 2)  # <- broadcast-loss'), _STEP, _LOOP),
        ".squeeze(-1) - y",
    ),
    "a rate that is too high": (
        script(_JAX, _LOSS, _STEP.replace("0.1 * g, params, grads)", "3.0 * g, params, grads)  # <- exploding"), _LOOP),
        "p - 0.",
    ),
    "no upstream gradient": (
        script(
            _JAX,
            """
            @jax.custom_vjp
            def wave(z):
                return jnp.sin(z)


            def wave_forward(z):
                return jnp.sin(z), z


            def wave_backward(z, upstream):
                return (jnp.cos(z),)  # <- bad-custom-gradient


            wave.defvjp(wave_forward, wave_backward)
            """,
            _LOSS.replace('x @ params["w"]', 'wave(x @ params["w"])'),
            _STEP,
            _LOOP,
        ),
        "return (upstream * jnp.cos(z),)",
    ),
}
SCRIPTS = {f"torch: {name}": case for name, case in TORCH.items()} | {
    f"jax: {name}": case for name, case in JAX.items()
}
