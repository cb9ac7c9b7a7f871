"""A JAX loop with the plain Monitor. Its copy of the pytree is safe from buffer donation."""

from functools import partial

import jax
import jax.numpy as jnp

from stopwatch_es import Monitor

x = jax.random.normal(jax.random.key(0), (300, 40))
y = x[:, :10].sum(axis=1) + 2 * jax.random.normal(jax.random.key(1), (300,))


def compute_loss(params, x, y):
    return jnp.mean((x @ params["w"] + params["b"] - y) ** 2)


@partial(jax.jit, donate_argnums=0)
def train_step(params):
    return jax.tree.map(lambda p, g: p - 0.05 * g, params, jax.grad(compute_loss)(params, x[:60], y[:60]))


params = {"w": jnp.zeros(40), "b": jnp.zeros(())}
monitor = Monitor(patience=5)
for _ in range(1000):
    params = train_step(params)
    if monitor.should_stop(compute_loss(params, x[60:], y[60:]), params):
        break
params = monitor.load()

print(monitor)
print(f"restored model {compute_loss(params, x[60:], y[60:]):.6g}")
