"""Dropout's masks and the initial weights."""

import itertools

import numpy as np
import pytest

from tercet import Matrix, nn
from tercet.nn.layer import reseed
from tests.arrays import FLOATS, assert_close, assert_same_bits, normal
from tests.backends import on
from tests.nn.comparing import their

COUNT = 40_000


def mask(layer, shape=COUNT, device="numpy"):
    return layer(Matrix.ones(shape, device=device)).numpy() != 0


def assert_share(flags, expected):
    """Within five standard deviations."""
    assert abs(flags.mean() - expected) <= 5 * np.sqrt(expected * (1 - expected) / flags.size)


@pytest.mark.parametrize("p", [0, 0.01, 0.3, 0.9, 1])
def test_the_share_that_is_dropped(p):
    assert_share(~mask(nn.Dropout(p).initialize(0)), p)


@pytest.mark.parametrize("dtype", FLOATS)
def test_values_and_gradients_share_a_mask_and_a_factor(dtype):
    layer, real = nn.Dropout(0.3).initialize(0), np.float64 if dtype == "float64" else np.float32
    factor = mask(nn.Dropout(0.3).initialize(0), (67, 71)) * real(1 / 0.7)
    for seed, run in enumerate((layer, layer.backward)):
        x = normal(seed, (67, 71), dtype)
        assert_same_bits(run(Matrix(x, device="numpy")).numpy(), (x.astype(real) * factor).astype(dtype))


def test_masks_of_other_seeds_steps_names_and_places_are_independent():
    def draw(seed=0, step=0, name="a"):
        model = nn.Sequential(**{name: nn.Dropout()})
        reseed(model, seed, step)
        return mask(model)

    first = draw()
    assert_same_bits(draw(), first)
    masks = [first, draw(seed=1), draw(step=1), draw(1, 1), draw(step=2**32), draw(name="b"), np.roll(first, 1)]
    for a, b in itertools.combinations(masks, 2):
        assert_share(a == b, 0.5)


def test_each_training_pass_is_a_step_and_evaluation_is_none():
    layer, x = nn.Dropout().initialize(5), Matrix(normal(0), device="numpy")
    masks = [mask(layer), mask(layer)]
    assert_same_bits(layer.eval()(x).numpy(), x.numpy())
    assert_same_bits(layer.backward(x).numpy(), x.numpy())
    masks.append(mask(layer.train()))
    for step in (2, 0, 1):
        reseed(layer, 5, step)
        assert_same_bits(mask(layer), masks[step])


def test_a_mask_goes_by_index_and_not_by_place_in_memory():
    transposed = nn.Dropout().initialize(0)(Matrix.ones((71, 67), device="numpy").T).numpy() != 0
    assert_same_bits(transposed.reshape(-1), mask(nn.Dropout().initialize(0))[: 67 * 71])


def test_a_dropped_nan_stays_visible():
    assert np.isnan(nn.Dropout(1.0)(Matrix([np.nan], device="numpy")).item())


@on("cpu", "pocl", "cuda")
def test_every_device_draws_the_same_masks(device):
    here, there = nn.Dropout(0.3).initialize(7), nn.Dropout(0.3).initialize(7)
    for _ in range(2):
        assert_same_bits(there(Matrix(normal(0), device=device)).numpy() != 0, mask(here, normal(0).shape))


@pytest.mark.parametrize(("name", "arguments"), [("Linear", (7, 3000)), ("Conv2d", (2, 3000, (3, 2)))])
def test_initial_values_are_distributed_as_in_pytorch(name, arguments):
    ours = getattr(nn, name)(*arguments, device="numpy").initialize(0)
    for key, expected in their(name, *arguments).state_dict().items():
        values, bound = ours.state_dict()[key].numpy(), 1 / np.sqrt(ours.weight[0].size)
        # Of 3,000 uniform values, one is all but sure to lie within a hundredth of the end.
        assert_close([np.abs(values).max(), expected.abs().max()], bound * 0.995, rtol=0.00503)
        for share in (0.1, 0.5, 0.75):
            assert_share(values < bound * (2 * share - 1), share)
    assert_share((ours.weight.numpy().reshape(-1)[:3000] > 0) == (ours.bias.numpy() > 0), 0.5)


def test_batch_norm_starts_and_restarts_as_in_pytorch():
    fresh, used = nn.BatchNorm(3, device="numpy"), nn.BatchNorm(3, device="numpy")
    used(normal(0, (4, 3)))
    used.weight[...] = used.bias[...] = 5
    for layer in (fresh, used.initialize(0)):
        for name, expected in their("BatchNorm1d", 3).state_dict().items():
            assert_close(layer.state_dict()[name].numpy(), expected)


@on("cpu")
def test_weights_follow_from_the_seed_and_the_name(device):
    def weights(seed, names="ab", device="numpy"):
        model = nn.Sequential(**{name: nn.Linear(5, 7, device=device) for name in names})
        return {name: array.numpy() for name, array in model.initialize(seed).state_dict().items()}

    first = weights(1)
    for name, array in first.items():
        assert_same_bits(weights(1, "cba", device)[name], array)
        assert np.abs(weights(2)[name] - array).min() > 0
    assert np.abs(first["a.weight"] - first["b.weight"]).min() > 0


def test_without_a_seed_layers_differ():
    a, b = (nn.Linear(5, 7, device="numpy").weight.numpy() for _ in range(2))
    assert np.abs(a - b).max() > 0
    assert (mask(nn.Dropout()) != mask(nn.Dropout())).any()
