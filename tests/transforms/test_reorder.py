"""Temporaries may lie in any order of their axes, and nothing shows it but the work that is left."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet import Matrix, jit, nn
from tercet.transforms.programs import reorder, schedule
from tests.arrays import assert_same_bits, normal
from tests.backends import on, open_backend

PARTS = st.sampled_from([slice(None), slice(None), slice(1, None), slice(None, None, -1), slice(None, -1, 2), 0, -1])


@st.composite
def cases(draw):
    shape = draw(st.lists(st.integers(1, 5), min_size=2, max_size=4))
    order, other = (draw(st.permutations(range(len(shape)))) for _ in range(2))
    read, written = (tuple(draw(PARTS) for _ in shape) for _ in range(2))
    ending = draw(st.sampled_from(["part", "sum", "flat", "joined", "strided", "whole"]))

    def function(a, b):
        c = a.transpose(order) * 3 + b.transpose(order)
        c[(*written, ...)] *= 2
        d = (c - a.transpose(order)).transpose(other)
        return {
            "part": lambda: d[read] + 1,
            "sum": lambda: d.sum(0),
            "flat": lambda: c.reshape(-1) + 1,
            "joined": lambda: c.reshape(len(c), -1).T + 1,
            "strided": lambda: c.reshape(-1)[1::3] + 1,
            "whole": lambda: d + 1,
        }[ending]()

    whole_numbers = np.random.default_rng(len(shape)).integers(-99, 99, (2, *shape))
    return function, whole_numbers.astype("float32")


def check(case, device):
    function, arrays = case
    found = jit(function)(*(Matrix(array, device=device) for array in arrays))
    assert_same_bits(np.asarray(found.numpy()) + 0, np.asarray(function(*arrays)) + 0)


def test_any_view_of_a_reordered_temporary_has_numpys_values(monkeypatch):
    changed = []

    def everywhere(graph, _):
        changed.append((new := reorder.reordered(graph, [0])) != graph)
        return new

    monkeypatch.setattr(schedule, "reordered", everywhere)
    monkeypatch.setattr(schedule, "_schedules", {})
    settings(max_examples=400)(given(cases())(lambda case: check(case, open_backend("numpy"))))()
    assert sum(changed) > 20


@on("cpu", "pocl")
def test_a_residual_connection_is_part_of_its_convolutions_kernel(device):
    first, second, third = layers = [nn.Conv2d(8, 8, 1).initialize(seed).to(device) for seed in range(3)]

    def function(x):
        y = first(x)
        return third(np.maximum(second(y) + y, 0))

    x = Matrix(normal(0, (2, 8, 5, 7)), device=device)
    compiled = jit(function)
    assert_same_bits(compiled(x).numpy(), function(x).numpy())
    kinds = [step.split()[0] for step in compiled.report().steps]
    assert kinds == ["product"] * len(layers)
