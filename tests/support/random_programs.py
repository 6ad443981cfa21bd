"""Seeded programs of the ops that generated kernels take, in any order and at any shape."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tapwise_lowering import boundary, ops
from tapwise_lowering.kernels import attention
from tapwise_lowering.kernels.softmax import log_softmax, softmax
from tapwise_lowering.options import Options
from tapwise_lowering.rules.aten import normalization, pooling
from tapwise_lowering.rules.aten.convolution import convolution
from tapwise_lowering.rules.aten.elementwise import gelu, relu

CPU = Options("cpu", fast_math=True)
CHANNELS = (1, 2, 3, 4, 7, 8, 16, 17, 24, 32, 40, 70)


class Program:
    """Called with arrays, it makes the same choices again. Called with none, it collects their shapes."""

    def __init__(self, seed, length=7):
        self.seed, self.length, self.shapes = seed, length, []
        boundary.eval_shape(self)
        draw = np.random.default_rng(seed)
        self.arrays = [draw.standard_normal(shape, np.float32) for shape in self.shapes]

    def __call__(self, *arrays):
        self.random, self._given = random.Random(self.seed), iter(arrays)
        pick = self.random.choice
        self.values = [
            self.array(pick((1, 2)), pick(CHANNELS), self.random.randint(2, 19), pick((2, 5, 8, 13, 20)))
        ]
        steps = [name for name in dir(self) if name.startswith("step_")]
        for name in self.random.choices(steps, k=self.length):
            self.values.append(getattr(self, name)(self.values[-1]))
        return [self.values[-1], pick(self.values)]

    def array(self, *shape):
        if (given := next(self._given, None)) is not None:
            return given
        self.shapes.append(shape)
        return jnp.zeros(shape, np.float32)

    def weight(self, *shape):
        return self.array(*shape) / math.sqrt(math.prod(shape[1:]))

    def other(self, x):
        return self.random.choice(
            [y for y in self.values[:-1] if y.shape == x.shape] or [self.array(*x.shape)]
        )

    def step_convolution(self, x):
        pick, channels = self.random.choice, x.shape[1]
        groups = pick([1, 1, channels, math.gcd(channels, 4)])
        outputs = (
            channels if groups == channels > 1 else groups * pick(CHANNELS[:8] if groups > 1 else CHANNELS)
        )
        window, stride, dilation = pick((1, 3, 3, 3, 5)), pick((1, 1, 1, 2)), pick((1, 1, 2))
        transposed = x[0, 0].size < 100 and pick((False, False, True))
        sides = (channels, outputs // groups) if transposed else (outputs, channels // groups)
        geometry = [stride], [window // 2 * dilation], [dilation], transposed, [0], groups
        return convolution(
            x, self.weight(*sides, window, window), self.array(outputs), *geometry, options=CPU
        )

    step_another_convolution = step_convolution

    def step_activation(self, x):
        functions = relu, gelu, jax.nn.silu, jnp.tanh, lambda x: jnp.log1p(x * x), lambda x: (1 + x * x) ** -2
        return self.random.choice(functions)(x)

    def step_residual(self, x):
        return self.random.choice([jnp.add, jnp.multiply, jnp.subtract])(x, self.other(x))

    def step_broadcast(self, x):
        return x * self.array(*(self.random.choice((1, size)) for size in x.shape))

    def step_concatenation(self, x):
        parts = [x, *(self.other(x) for _ in range(self.random.choice((1, 1, 3))))]
        return jnp.concatenate(parts, self.random.choice((1, 1, 2, 3))) if x.size < 20_000 else x

    def step_pad(self, x):
        amounts = [self.random.randint(0, min(size - 1, 2)) for size in x.shape[:1:-1] for _ in range(2)]
        return ops.pad(x, amounts, self.random.choice(("constant", "reflect", "replicate", "circular")))

    def step_resize(self, x):
        size = [
            self.random.choice((2 * n if n < 16 else n // 2, self.random.randint(2, 21))) for n in x.shape[2:]
        ]
        return ops.interpolate(x, size, mode=self.random.choice(("nearest", "bilinear", "bicubic", "area")))

    def step_pool(self, x):
        window = self.random.choice((2, 3))
        if self.random.random() < 0.5:
            return pooling.avg_pool(2, x, [window], [2], [1])
        return pooling._max_pool(2, x + self.array(*x.shape), [window], [2], [1])[0]

    def step_view(self, x):
        axis, pick = self.random.randint(1, 3), self.random.choice
        views = (
            lambda: lax.slice_in_dim(x, x.shape[axis] // 3, None, pick((1, 2)), axis),
            lambda: jnp.flip(x, axis),
            lambda: jnp.roll(x, 2, axis),
            lambda: x.swapaxes(axis, pick((1, 2, 3))),
            lambda: x.reshape(len(x), x.shape[2], x.shape[3], x.shape[1]),
            lambda: ops.pixel_shuffle(x, 2) if x.shape[1] % 4 == 0 else x,
        )
        return pick(views)()

    def step_norm(self, x):
        channels = x.shape[1]
        scale, shift = self.array(channels), self.array(channels)
        norms = (
            lambda: normalization.layer_norm(x.swapaxes(1, 3), [channels], scale, shift, 0.1)[0].swapaxes(
                1, 3
            ),
            lambda: normalization.batch_norm_no_stats(x, scale, shift, True, 0, 0.1)[0],
            lambda: normalization.group_norm(
                x, scale, shift, len(x), channels, 0, math.gcd(channels, 2), 0.1
            )[0],
            lambda: self.random.choice([softmax, log_softmax])(x, self.random.randint(1, 3)),
            lambda: x * lax.logistic(x.mean((2, 3), keepdims=True)),
        )
        return self.random.choice(norms)()

    def step_linear(self, x):
        axis = self.random.choice((1, 3))
        weight = self.weight(self.random.choice(CHANNELS), x.shape[axis])
        return jnp.inner(x.swapaxes(axis, 3), weight).swapaxes(axis, 3)

    def step_attention(self, x):
        query, keys, values = (y.transpose(0, 2, 3, 1) for y in (x / 2, self.other(x), self.other(x)))
        mask = self.random.choice([None, self.array(x.shape[3], x.shape[3])])
        causal = self.random.random() < 0.2
        return attention.by_products(query, keys, values, mask, causal, None, None, CPU).transpose(0, 3, 1, 2)

    def with_gradients(self, *arrays):
        results, pull_back = jax.vjp(self, *arrays)
        return [*results, *pull_back([jnp.cos(y) for y in results])]
