"""One spelling of a few ops, and of taking gradients, for all three frameworks."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

NAMES = ("tensorflow", "torch", "jax")
# JAX compiles every op that it runs eagerly, so tests of many small cases are slow on it.
SLOW_ON_JAX = ("tensorflow", "torch", pytest.param("jax", marks=pytest.mark.slow))
_SAME = ("exp", "sin", "cos", "tanh", "sqrt", "abs", "sign", "round", "floor", "where", "maximum", "reshape")


def _tensorflow():
    import tensorflow as tf

    def grad(fn, *args, wrt=(0,)):
        with tf.GradientTape() as tape:
            tape.watch([arg for arg in tf.nest.flatten(args) if tf.is_tensor(arg) and arg.dtype.is_floating])
            total = tf.reduce_sum(fn(*args))
        return tape.gradient(total, [args[position] for position in wrt])

    return SimpleNamespace(
        **{name: getattr(tf, name) for name in _SAME},
        tensor=tf.constant,
        log=tf.math.log,
        sum=tf.reduce_sum,
        max=lambda x, axis: tf.reduce_max(x, axis),
        t=tf.transpose,
        relu=tf.nn.relu,
        softmax=tf.nn.softmax,
        cumsum=tf.cumsum,
        sort=tf.sort,
        inv=tf.linalg.inv,
        stop=tf.stop_gradient,
        cast=lambda x, dtype: tf.cast(x, dtype),
        grad=grad,
        staged_grad=lambda fn, *args, wrt=(0,): tf.function(lambda *a: grad(fn, *a, wrt=wrt), jit_compile=True)(*args),
        numpy=np.asarray,
    )


def _torch():
    import torch
    from torch.utils import _pytree as tree

    def grad(fn, *args, wrt=(0,)):
        def watch(x):
            return x.requires_grad_() if torch.is_tensor(x) and x.is_floating_point() and x.is_leaf else x

        args = tree.tree_map(watch, args)
        sources, layout = tree.tree_flatten([args[position] for position in wrt])
        return tree.tree_unflatten(torch.autograd.grad(fn(*args).sum(), sources, create_graph=True), layout)

    return SimpleNamespace(
        **{name: getattr(torch, name) for name in (*_SAME, "log", "sum", "relu", "cumsum", "t")},
        tensor=lambda value: torch.tensor(np.asarray(value)),
        max=torch.amax,
        softmax=lambda x: torch.softmax(x, -1),
        sort=lambda x: torch.sort(x).values,
        inv=torch.linalg.inv,
        stop=torch.detach,
        cast=lambda x, dtype: x.to(getattr(torch, dtype)),
        grad=grad,
        staged_grad=lambda fn, *args, wrt=(0,): grad(torch.compile(fn, backend="aot_eager"), *args, wrt=wrt),
        numpy=lambda x: x.detach().numpy(),
    )


def _jax():
    import jax
    import jax.numpy as jnp

    def grad(fn, *args, wrt=(0,)):
        return jax.grad(lambda *a: jnp.sum(fn(*a)), argnums=wrt)(*args)

    return SimpleNamespace(
        **{name: getattr(jnp, name) for name in (*_SAME, "log", "sum", "max", "cumsum", "sort")},
        tensor=jnp.asarray,
        t=jnp.transpose,
        relu=jax.nn.relu,
        softmax=jax.nn.softmax,
        inv=jnp.linalg.inv,
        stop=jax.lax.stop_gradient,
        cast=lambda x, dtype: x.astype(dtype),
        grad=grad,
        staged_grad=lambda fn, *args, wrt=(0,): grad(jax.jit(fn), *args, wrt=wrt),
        numpy=np.asarray,
    )


@cache
def toolkit(name):
    kit = {"tensorflow": _tensorflow, "torch": _torch, "jax": _jax}[name]()
    kit.name = name
    kit.floats = lambda value: kit.tensor(np.asarray(value, "float32"))
    return kit
