"""What `gradmend fix` costs, against one plain run of the mended script for the same 50 steps.

Times are CPU seconds of each command and all its processes, so a busy machine changes them little.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 3
LIMIT = 4.0

TORCH = """
import numpy as np
import torch
from torch import nn

x, y = torch.randn(64, 784), torch.randint(10, (64,))
body, head = nn.Linear(784, 128), nn.Linear(128, 10)
optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()])
for step in range(50):
    hidden = body(x).relu()
    loss = nn.functional.cross_entropy(head(hidden), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
TENSORFLOW = """
import keras
import numpy as np
import tensorflow as tf

def loss(labels, logits):
    return keras.losses.sparse_categorical_crossentropy(labels, tf.stop_gradient(logits), from_logits=True)

model = keras.Sequential([keras.Input((784,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)])
model.compile("adam", loss)
model.fit(np.random.randn(3200, 784), np.random.randint(10, size=3200), batch_size=64, verbose=0)
"""
JAX = """
import jax
import jax.numpy as jnp
import numpy as np

x, y = np.random.randn(64, 784), np.eye(10)[np.random.randint(10, size=64)]
params = [0.03 * np.random.randn(784, 128), 0.1 * np.random.randn(128, 10)]

def loss(params):
    hidden = np.tanh(x @ params[0])
    return -jnp.mean(y * jax.nn.log_softmax(hidden @ params[1]))

@jax.jit
def step(params):
    return jax.tree.map(lambda value, gradient: value - 0.1 * gradient, params, jax.grad(loss)(params))

for _ in range(50):
    params = step(params)
"""
SCRIPTS = {
    "PyTorch, a NumPy call": TORCH.replace("body(x).relu()", "torch.tensor(np.tanh(body(x).detach().numpy()))"),
    "PyTorch, no zero_grad": TORCH.replace("    optimizer.zero_grad()\n", ""),
    "Keras on TensorFlow, a stop": TENSORFLOW,
    "JAX, a NumPy call": JAX,
}


def cpu_seconds(folder, *words):
    before = os.times()
    subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, check=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def one_round(text):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(text)
        mending = cpu_seconds(folder, "-m", "gradmend", "fix", "--write", "train.py")
        assert script.read_text() != text
        return mending, cpu_seconds(folder, "train.py")


def main():
    ratios = []
    print(f"{'':30}{'fix':>8}{'plain':>8}{'ratio':>8}")
    for name, text in SCRIPTS.items():
        mending, plain = map(statistics.median, zip(*(one_round(text) for _ in range(ROUNDS)), strict=True))
        ratios.append(mending / plain)
        print(f"{name:30}{mending:7.1f}s{plain:7.1f}s{ratios[-1]:7.1f}x", flush=True)
    return f"a repair takes more than {LIMIT:g} plain runs" if max(ratios) > LIMIT else 0


if __name__ == "__main__":
    sys.exit(main())
