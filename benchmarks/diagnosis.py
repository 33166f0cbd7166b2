"""What `gradmend run` costs healthy training, and how its search grows with the graph.

Two processes, one plain and one watched, do the same work at once on one core, so that noise slows both alike.
Each figure is the median ratio of their CPU times. Name frameworks as arguments to run only those.
"""

import hashlib
import os
import statistics
import subprocess
import sys
import time

ROUNDS = 9
LOOPS = {"torch": ["PyTorch"], "jax": ["JAX, jit"], "tensorflow": ["fit", "fit, XLA", "eager loop"]}
MEMORY_STEPS = 10_000


def serve_tensorflow():
    import keras
    import numpy as np
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    x = np.random.randn(12_800, 784).astype("float32")
    y = np.where(np.random.rand(len(x)) < 0.8, x[:, :10].argmax(axis=1), 0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    models = {}
    for name in LOOPS["tensorflow"]:
        models[name] = keras.Sequential([keras.Input((784,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)])
        models[name].compile("adam", loss, jit_compile="XLA" in name)
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(32).cache()

    def train(name):
        model, start = models[name], time.process_time()
        if name.startswith("fit"):
            model.fit(batches, shuffle=False, verbose=0)
        for first in range(0, 1600, 32) if name == "eager loop" else ():
            with tf.GradientTape() as tape:
                value = loss(y[first : first + 32], model(x[first : first + 32]))
            model.optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
        return time.process_time() - start

    def weights(name):
        return digest(models[name].get_weights())

    def growth(mode):
        w = tf.Variable(x[:64])

        def step(batch):
            with tf.GradientTape() as tape:
                value = tf.nn.l2_loss(w - batch)
            w.assign_sub(0.1 * tape.gradient(value, w))

        step = tf.function(step) if mode == "tf.function" else step
        for number in range(1000 + MEMORY_STEPS):
            if number == 1000:
                before = resident_mib()
            step(tf.constant(x[number : number + 64]))
        return resident_mib() - before

    def search(size):
        from gradmend import watch

        w = tf.Variable(0.3)
        with watch() as report:
            with tf.GradientTape() as tape:
                value = tf.round(w)
                for _ in range(int(size)):
                    value = tf.raw_ops.Neg(x=value)
                value = tf.stop_gradient(value)  # so that the time below is the search's, not the backward pass's
            start = time.process_time()
            tape.gradient(value, w)
            seconds = time.process_time() - start
        assert [finding.cause for finding in report.findings] == ["discrete-op", "stop-gradient"]
        return seconds

    answer(train=train, weights=weights, growth=growth, search=search)


def serve_torch():
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, y, tokens = torch.randn(32, 784), torch.randint(10, (32,)), torch.randint(64, (8, 32))
    net = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(net.parameters(), 1e-5)

    def steps(count, model, optimizer, inputs, wanted):
        start = time.process_time()
        for _ in range(count):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs).flatten(0, -2), wanted.flatten()).backward()
            optimizer.step()
        return time.process_time() - start

    def first_steps(_):
        blocks = [nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True) for _ in range(4)]
        model = nn.Sequential(nn.Embedding(64, 64), *blocks, nn.Linear(64, 64))
        return steps(25, model, torch.optim.AdamW(model.parameters()), tokens, tokens)

    answer(
        train=lambda _: steps(400, net, optimizer, x, y),
        weights=lambda _: digest(parameter.detach().numpy() for parameter in net.parameters()),
        first_steps=first_steps,
    )


def serve_jax():
    import jax
    import numpy as np

    random = np.random.default_rng(0)
    x, y = jax.device_put((random.normal(size=(32, 784)), random.normal(size=(32, 10))))
    state = [jax.device_put([random.normal(size=shape) / 30 for shape in ((784, 128), (128, 10))])]

    @jax.jit
    def step(params, x, y):
        gradients = jax.grad(lambda p: ((jax.nn.relu(x @ p[0]) @ p[1] - y) ** 2).mean())(params)
        return [weight - 1e-4 * gradient for weight, gradient in zip(params, gradients, strict=True)]

    def train(_):
        start = time.process_time()
        for _ in range(1000):
            state[0] = step(state[0], x, y)
        jax.block_until_ready(state)
        return time.process_time() - start

    answer(train=train, weights=lambda _: digest(map(np.asarray, state[0])))


def answer(**jobs):
    """Runs each job that is named on standard input, and prints its result."""
    for line in sys.stdin:
        job, argument = line.strip().split(" ", 1)
        print(jobs[job](argument), flush=True)


def digest(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def resident_mib():
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


def start(framework, *launcher):
    command = [sys.executable, *launcher, "-m", "benchmarks.diagnosis", "serve", framework]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def ask(process, job):
    print(job, file=process.stdin, flush=True)
    return reply(process)


def reply(process):
    if not (answer := process.stdout.readline()):
        raise SystemExit(process.communicate()[1])
    return answer.strip()


def ratio(both, job, warm_up):
    rounds = []
    for _ in range(warm_up + ROUNDS):
        for process in both:
            print(job, file=process.stdin, flush=True)
        rounds.append([float(reply(process)) for process in both])
    return statistics.median(with_it / without for without, with_it in rounds[warm_up:])


def report_growth(plain, watched):
    print(f"\nMemory growth over {MEMORY_STEPS:,} watched steps")
    for mode in ("eager", "tf.function"):
        print(f"{mode:<30}{float(ask(watched, f'growth {mode}')):>12.1f} MiB")
    print("\nFlow and search, for two cuts in a chain of ops")
    for size in (10_000, 100_000):
        seconds = float(ask(plain, f"search {size}"))
        print(f"{size:<30,}{seconds:>14.2f} s{seconds / size * 1e6:>8.1f} µs an op")


def main():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print(f"{'Healthy training':<30}{'watched / plain':>16}{'target':>9}  weights")
    for framework in sys.argv[1:] or LOOPS:
        plain, watched = both = start(framework), start(framework, "-m", "gradmend", "run")
        for name in LOOPS[framework]:
            cost = ratio(both, f"train {name}", 3)
            assert ask(plain, f"weights {name}") == ask(watched, f"weights {name}"), (
                f"watching changed {name}'s weights"
            )
            print(f"{name:<30}{cost:>15.3f}x{1.05:>8.2f}x  bit-identical", flush=True)
        if framework == "torch":
            print(f"{'A Transformer, first 25 steps':<30}{ratio(both, 'first_steps -', 1):>15.3f}x{2:>8.2f}x")
        if framework == "tensorflow":
            report_growth(plain, watched)
        plain.communicate()
        summary = watched.communicate()[1].splitlines()[-1]
        assert watched.returncode == 0 and "no lost gradient" in summary, summary


if __name__ == "__main__":
    globals()[f"serve_{sys.argv[2]}"]() if sys.argv[1:2] == ["serve"] else main()
