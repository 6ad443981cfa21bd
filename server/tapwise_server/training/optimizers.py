"""optax's optimisers, with the meaning that PyTorch gives to their arguments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from tapwise_server.training.recipe import Optimizer, Recipe, Schedule

_CLIP_EPS = 1e-6
"""What clip_grad_norm_ adds to the norm."""


def direction(spec: Optimizer, groups: Mapping[str, int]) -> optax.GradientTransformation:
    """From gradients to what is subtracted at a rate of 1. The rates are an argument of the step."""
    decay = _add_decayed_weights(spec, groups)
    if spec.name == "sgd":
        return optax.chain(
            decay, optax.trace(spec.momentum, spec.nesterov) if spec.momentum else optax.identity()
        )
    adam = _scale_by_adam(*spec.betas, spec.eps)
    return optax.chain(adam, decay) if spec.name == "adamw" else optax.chain(decay, adam)


def _add_decayed_weights(spec: Optimizer, groups: Mapping[str, int]) -> optax.GradientTransformation:
    usual = spec.weight_decay if spec.weight_decay is not None else 0.01 * (spec.name == "adamw")

    def decayed(name: str, move: Array, parameter: Array) -> Array:
        own = spec.groups[groups[name]].weight_decay if name in groups else None
        strength = usual if own is None else own
        return move + strength * parameter if strength else move

    return optax.stateless(lambda moves, old: {name: decayed(name, moves[name], old[name]) for name in moves})


def _scale_by_adam(beta1: float, beta2: float, eps: float) -> optax.GradientTransformation:
    """optax's, with the same state. Its own works out the bias correction in float64, which a TPU lacks."""

    def update(gradients: Any, state: Any, _: Any = None) -> tuple[Any, Any]:
        means = optax.tree_utils.tree_update_moment(gradients, state.mu, beta1, 1)
        squares = optax.tree_utils.tree_update_moment_per_elem_norm(gradients, state.nu, beta2, 2)
        count = optax.safe_increment(state.count)
        corrected = _unbiased(means, beta1, count), _unbiased(squares, beta2, count)
        moves = jax.tree.map(lambda mean, square: mean / (jnp.sqrt(square) + eps), *corrected)
        return moves, optax.ScaleByAdamState(count, means, squares)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def _unbiased(moments: Any, beta: float, count: Array) -> Any:
    """Divided by 1 - beta**count, which as written would lose three of float32's seven digits."""
    if beta == 0:
        return moments
    divisors = {
        dtype: -lax.expm1(count.astype(dtype) * math.log(beta), accuracy=lax.AccuracyMode.HIGHEST)
        for dtype in dict.fromkeys(moment.dtype for moment in jax.tree.leaves(moments))
    }
    return jax.tree.map(lambda moment: moment / divisors[moment.dtype], moments)


def moved(
    spec: Optimizer, groups: Mapping[str, int], rates: Sequence[Array], gradients: Any, old: tuple[Any, Any]
) -> tuple[Any, Any]:
    """The parameters and the optimiser's state, after one step at the `rates` of that step."""
    parameters, state = old
    moves, state = direction(spec, groups).update(gradients, state, parameters)
    return {
        name: (p - rates[groups.get(name, -1)].astype(p.dtype) * moves[name]).astype(p.dtype)
        for name, p in parameters.items()
    }, state


def averaged(
    decay: float, average: Mapping[str, Array], weights: Mapping[str, Array], is_first: Array
) -> dict[str, Array]:
    """As PyTorch's AveragedModel with `get_ema_multi_avg_fn`, which starts from the first step's weights."""
    return {
        name: jnp.where(is_first, weights[name], old + (1 - decay) * (weights[name] - old))
        for name, old in average.items()
    }


def clipped(gradients: Any, recipe: Recipe) -> tuple[Any, Array]:
    """Also the norm before clipping."""
    norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in jax.tree.leaves(gradients)))
    if recipe.clip_norm is not None:
        scale = jnp.minimum(1, recipe.clip_norm / (norm + _CLIP_EPS))
        gradients = jax.tree.map(lambda g: g * scale.astype(g.dtype), gradients)
    if (limit := recipe.clip_value) is not None:
        gradients = jax.tree.map(lambda g: jnp.clip(g, -limit, limit), gradients)
    return gradients, norm


def rates(recipe: Recipe, step: int, total: int) -> list[float]:
    """After `step` steps: each group's, and then that of all other parameters."""
    usual = recipe.optimizer.lr
    peaks = [usual if group.lr is None else group.lr for group in recipe.optimizer.groups]
    return [_rate(recipe.schedule, peak, step, total) for peak in (*peaks, usual)]


def _rate(schedule: Schedule, peak: float, step: int, total: int) -> float:
    """LinearLR while warming up, then CosineAnnealingLR, LinearLR or PolynomialLR."""
    if step < schedule.warmup:
        return peak * (step + 1) / schedule.warmup
    if schedule.name == "constant":
        return peak
    done = (step - schedule.warmup) / (total - schedule.warmup)
    power = schedule.power if schedule.name == "poly" else 1
    left = (1 + math.cos(math.pi * done)) / 2 if schedule.name == "cosine" else (1 - done) ** power
    return schedule.final_lr + (peak - schedule.final_lr) * left
