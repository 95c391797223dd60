"""A physics-informed network in JAX: Optax's Adam in one compiled loop, members under vmap."""

from typing import Any

import numpy as np

from odearena import Array, Estimator, Network, Settings, Trainer, Training, jax_device, jax_label

_MOST_EPOCHS = 100  # in one call; the rates are padded to this, so that nothing compiles again


def build(network: Network, settings: Settings) -> Trainer:
    import jax
    import jax.numpy as jnp
    import optax

    def cast(array: Array) -> Any:
        return array.astype(settings.dtype)

    loss = network.loss("jax", cast)
    adam = optax.scale_by_adam()
    lower = cast(network.lower)
    upper = cast(network.upper)

    def train(w: Any, mean: Any, square: Any, data: Any, epoch: Any, rates: Any, n: Any) -> Any:
        def step(k: Any, carry: Any) -> Any:
            w, state = carry
            direction, state = adam.update(jax.grad(loss)(w, data), state)
            return jnp.clip(w - rates[k] * direction, lower, upper), state

        w, state = jax.lax.fori_loop(0, n, step, (w, optax.ScaleByAdamState(epoch, mean, square)))
        return w, state.mu, state.nu

    def train_members(w: Any, mean: Any, square: Any, data: Any, *schedule: Any) -> Any:
        if len(w) == 1:  # a plain matrix product is faster than a batch of one
            return [part[None] for part in train(w[0], mean[0], square[0], data[0], *schedule)]
        return jax.vmap(lambda *member: train(*member, *schedule))(w, mean, square, data)

    sharding = jax.sharding.SingleDeviceSharding(jax_device(settings.device))
    compiled_gradient = jax.jit(jax.value_and_grad(loss), in_shardings=sharding)
    compiled_fit = jax.jit(train_members, in_shardings=sharding)
    latest: Any = None

    def loss_and_gradient(weights: Array, reading_weights: Array) -> tuple[float, Array]:
        nonlocal latest
        value, latest = compiled_gradient(cast(weights), cast(reading_weights))
        return float(value), np.asarray(latest)

    def fit(training: Training, reading_weights: Array, rates: Array) -> Training:
        nonlocal latest
        arrays = map(cast, (*training[:3], reading_weights))
        padded = cast(np.pad(rates, (0, _MOST_EPOCHS - len(rates))))
        latest, mean, square = compiled_fit(*arrays, np.int32(training.epoch), padded, len(rates))
        epoch = training.epoch + len(rates)
        return Training(np.asarray(latest), np.asarray(mean), np.asarray(square), epoch)

    return Trainer(loss_and_gradient=loss_and_gradient, fit=fit, ran_on=lambda: jax_label(latest))


BACKENDS = [
    Estimator(
        name="pinn-jax",
        description="a physics-informed network in JAX, trained by Optax's Adam",
        framework="jax",
        requires=("optax",),
        build=build,
    )
]
