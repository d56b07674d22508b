"""Users' kernels made at random, compiled for the CPU and compared with the NumPy evaluator."""

import operator
import os
import random

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tests.arrays import assert_same_bits_or_both_nan
from tests.backends import on

DTYPES = ["float32", "float16", "bfloat16", "int8", "uint8", "int32", "bool"]
UNARY = [tercet.sqrt, abs, operator.neg, lambda x: x.astype("int32") >> 16, lambda x: x.astype("int32") << 16]
UNARY += [lambda x: x.astype("float16"), lambda x: x.astype("bfloat16"), lambda x: x.astype("int8"), lambda x: x != x]
BINARY = [operator.add, operator.sub, operator.mul, operator.truediv, operator.truediv, operator.lt, operator.eq]
BINARY += [tercet.maximum, tercet.minimum, lambda x, y: x.astype("int32") ^ y.astype("int32")]


def function_for(seed):
    def function(a, b, c, number):
        choose, values = random.Random(seed).choice, [a, b, c, number]
        for _ in range(14):
            x, y, z = values[-1].astype("float32"), *(choose(values).astype("float32") for _ in range(2))
            kind = choose(["unary", "binary", "binary", "where", "fixed"])
            if kind == "unary":
                values.append(choose(UNARY)(x) + y)
            elif kind == "binary":
                values.append(choose(BINARY)(x, y))
            else:
                values.append(tercet.where(number < 1 if kind == "fixed" else y < z, x, y))
        return values[-1].astype("float32") + a.astype("float32"), choose(values[4:]).astype("float32")

    return function


def results(device, fused, seed, size, number):
    """The first result overwrites the first operand, and some operands are strided."""
    generator, choose = np.random.default_rng(seed), random.Random(seed).choice
    floats = DTYPES[1:3] if seed % 3 == 0 else DTYPES[:3]
    dtypes = [choose(floats), *(choose(floats if seed % 3 == 0 else DTYPES) for _ in range(2)), choose(floats)]
    values = generator.normal(size=(4, 2 * size)) * 9
    values[:, ::17] = generator.choice([0.0, -0.0, np.inf, np.nan, 1e-40], size=values[:, ::17].shape)
    wholes = [
        Matrix(row.astype("float32"), device="numpy").astype(dtype).to(device) for row, dtype in zip(values, dtypes)
    ]
    a, b, c, out = (whole[::2] if choose(range(6)) == 0 else whole[1 : size + 1] for whole in wholes)
    fused(a, b, c, np.float32(number), out=(a, out))
    return [whole.numpy() for whole in wholes]


@on("cpu")
@pytest.mark.parametrize("seed", range(300 if os.environ.get("TERCET_TEST_FULL") else 8))
def test_a_random_kernel_gives_the_evaluators_bits(device, seed):
    fused = tercet.kernel(function_for(seed))
    for size, number in (7, 0.5), (41, 3.0), (333, 0.5), (4500, 3.0):
        expected = results("numpy", fused, seed, size, number)
        for found, wanted in zip(results(device, fused, seed, size, number), expected):
            assert_same_bits_or_both_nan(found, wanted)
