"""Writes random programs as users of PyTorch and JAX do, full of what would mean something else in NumPy.

`a` and `b` have the shape of `x`, `r` that of `v`, and `s` has no axes. Inside a loop, `i` is a row and `j` a column.
"""

import random

MATRICES = ["a", "b", "x", "(a * r)", "(b - s)", "(x * v)"]
COMMON = """
skip = a; a += {M}; b = skip * 0.5
b = a; a *= 0.9
row = a[i]; row += {R}; r = row * 0.5 + a[0]
r = r * 0.5 + a.{reduce}(0)
r = (r + {M}[order].sum(0)) / 3
s = s * 0.5 + {M}[i, j] * r[j]
s += {M}.mean() * 0.1
b = b * (a > {C}) + (order[:, None] / 4)
a = ({M} @ w @ w.T) / 9 + a * np.sqrt(0.2)
s = s + max(r[j], a[i, j]) / 3
"""
OWN = {
    "torch": """
r = {M}.{spread}(0) + r * 0.5
s = {M}.{spread}() * 0.5
b = b - {M}.{extreme}(1)[0][:, None] * 0.5
r = r * 0.5 + {M}.{extreme}(0)[1] / 4
a = {M}.sort(1)[0] * 0.9
r = r.repeat(2)[1 : m + 1]
b = {M}.transpose(0, 1).reshape(n, m)
r = r + torch.stack([a, b]).permute(0, 2, 1)[1, :, order].mean(1) * 0.3
r = {M}.median(0)[0] + r.flip(0) * 0.5
first = r[j]; r[j] = {S}; s = s + first * 0.5
r[0], r[j] = r[j], r[0]
a[i, j] += {S} * 0.3
a[i].mul_(0.5).add_({R})
flat = b.flatten(); flat[j] = {S}
kept = s; s += {S}; r = r * 0.5 + kept * 0.1
b = b.clamp(max={C}).masked_fill(a > {C}, 0.3) + b.cumsum(dim=1) / 5
r = {M}.gather(0, order[:1, None].expand(1, m)).squeeze(0) + r / a.size(0)
a = torch.softmax({M}, dim=1) + a.float().double() * 0.5
""",
    "jax": """
a = a.at[i, j].{update}({S})
r = r.at[order % m].add({S} * 0.2)
b = b.at[:, j].{update}(a[:, 0])
r = r.sort() * 0.5 + {M}.{spread}(0)
s = s * 0.5 + r[j + 2] + {M}[i + 1, -9]
r = r * 0.5 + {R}[jnp.arange(m) * 2]
a = jnp.where({M} > {C}, jnp.tanh(a), b * 0.5)
r = jax.lax.fori_loop(0, 2, lambda step, y: jnp.sin(y) + v, r)
kept = r; r -= {R} * 0.3; b = b * 0.5 + kept
a = jax.nn.softmax({M}, axis=1) + a * 0.5
""",
}
PACKAGES = {"torch": "torch", "jax": "jnp"}


class Writer:
    def __init__(self, seed, framework):
        self.rng, self.framework, self.lines = random.Random(seed), framework, []
        self.forms = (COMMON + OWN[framework]).split("\n")

    def __getitem__(self, name):
        """What fills a gap in a form."""
        return self.rng.choice(
            {
                "M": MATRICES,
                "R": ["r", "v", "x[i]", "(r * s)"],
                "S": ["v[j]", "x[i, j]", "(s * 0.5)", "r.mean()"],
                "C": [f"{self.rng.uniform(-0.5, 0.5):.3f}37"],
                "reduce": ["sum", "mean"],
                "spread": ["std", "var"],
                "extreme": ["max", "min"],
                "update": ["set", "add", "multiply"],
            }[name]
        )

    def block(self, indent, open_loops):
        for _ in range(self.rng.choice([1, 2, 3] if not open_loops else [1, 1, 2])):
            free, kind = [name for name in "ij" if name not in open_loops], self.rng.random()
            if free and kind < 0.3:
                name = self.rng.choice(free)
                self.lines.append(f"{indent}for {name} in range({'n' if name == 'i' else 'm'}):")
                self.block(indent + "    ", open_loops + name)
            elif kind > 0.9 and len(indent) < 16:
                self.lines.append(f"{indent}if {self['S']} > {self['C']}:")
                self.block(indent + "    ", "ij")
            else:
                form = self.rng.choice([each for each in self.forms if each])
                self.lines += [indent + step for step in form.format_map(self).split("; ")]

    def program(self):
        # Without a call of the framework's, the program may be undecided, and has to be refused or right.
        start = f"{PACKAGES[self.framework]}.tanh(x)" if self.rng.random() < 0.75 else "x / (1 + x * x)"
        self.lines += [
            "def program(x, w, v):",
            "    (n, m), i, j = x.shape, 1, -1",
            f"    a, b, r, s, order = {start}, x * 0.5, v * 1.0, v.mean(), x[:, 0].argsort()",
        ]
        self.block("    ", "")
        return "\n".join([*self.lines, "    return a, b, r, s,", ""])


def program(seed, framework):
    return Writer(seed, framework).program()
