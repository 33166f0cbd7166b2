"""A sampled road borrows the slope of its odds, through the surrogate and by hand."""
import jax
import jax.numpy as jnp

import gradmend

costs = jnp.array([3.0, 1.0, 2.0])


def trip_cost(logits, key):
    hard = jax.nn.one_hot(jax.random.categorical(key, logits, shape=(16,)), 3)
    soft = jnp.broadcast_to(jax.nn.softmax(logits), (16, 3))
    there = gradmend.surrogates.straight_through(hard, soft)
    back = hard + soft - jax.lax.stop_gradient(soft)
    return (there @ costs).mean() + (back @ costs).mean()


@jax.jit
def step(logits, key):
    cost, slope = jax.value_and_grad(trip_cost)(logits, key)
    return logits - 0.1 * slope, cost


logits = jnp.zeros(3)
for key in jax.random.split(jax.random.key(2), 4):
    logits, cost = step(logits, key)
