"""Outputs and gradients against PyTorch's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tercet
from tercet import Matrix, nn
from tests.arrays import FLOATS, assert_close, assert_same_bits, normal
from tests.backends import need, on
from tests.nn.comparing import assert_matches, both_passes, compare_layers, tensor, their, their_passes, whole

#: Arguments that both libraries take, and the input's shape.
LAYERS = {
    "Linear": ((19, 7), (13, 19)),
    "Conv2d": ((3, 5, 3, 2, 1), (2, 3, 9, 8)),
    "MaxPool2d": ((2,), (2, 5, 9, 8)),
    "AvgPool2d": ((2,), (2, 5, 9, 8)),
    "Flatten": ((), (2, 3, 4, 5)),
    "ReLU": ((), (67, 71)),
    "LeakyReLU": ((0.2,), (67, 71)),
    "Sigmoid": ((), (67, 71)),
    "Tanh": ((), (67, 71)),
    "Softmax": ((-1,), (13, 131)),
    "LogSoftmax": ((-1,), (13, 131)),
}
layouts = st.sampled_from(["NCHW", "NHWC"])


@pytest.fixture(scope="module", autouse=True)
def _one_pytorch_thread():
    """On arrays this small its threads only spin, which on a busy machine takes most of the time."""
    torch = need("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def compare(name, arguments, shape, device, dtype="float32", **options):
    layout = {"layout": options["layout"]} if "layout" in options else {}
    ours = getattr(nn, name)(*arguments, **layout, **({"device": "numpy"} if name in ("Linear", "Conv2d") else {}))
    compare_layers(ours, their(name, *arguments), shape, device, dtype, **options)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_agrees_in_each_dtype(name, dtype):
    compare(name, *LAYERS[name], "numpy", dtype)


@on("cpu")
@pytest.mark.parametrize("name", LAYERS)
def test_a_compiled_layer_agrees(device, name):
    compare(name, *LAYERS[name], device)


@given(st.data(), pairs(1, 4), pairs(1, 4), pairs(0, 4), pairs(1, 3), pairs(1, 5), layouts, st.booleans())
def test_any_convolution_is_exact_on_small_integers(data, size, stride, padding, dilation, channels, layout, bias):
    least = [max(1, d * (k - 1) + 1 - 2 * p) for k, p, d in zip(size, padding, dilation)]
    shape = data.draw(st.integers(1, 3)), channels[0], *(data.draw(st.integers(n, n + 6)) for n in least)
    arguments = *channels, size, stride, padding, dilation
    ours, theirs = (
        nn.Conv2d(*arguments, bias=bias, layout=layout, device="numpy"),
        their("Conv2d", *arguments, bias=bias),
    )
    compare_layers(ours, theirs, shape, "numpy", draw=whole, tolerance=0, layout=layout)


@pytest.mark.parametrize("name", ["MaxPool2d", "AvgPool2d"])
@settings(max_examples=40)
@given(st.data(), pairs(1, 5), st.none() | pairs(1, 4), st.integers(1, 5), layouts)
def test_any_pooling_agrees_and_the_first_of_equal_values_wins(name, data, size, stride, channels, layout):
    padding = tuple(data.draw(st.integers(0, k // 2)) for k in size)
    least = [max(1, k - 2 * p) for k, p in zip(size, padding)]
    shape = 2, channels, *(data.draw(st.integers(n, n + 6)) for n in least)

    def draw(seed, shape, dtype):
        # Multiples of the window's size have exact means.
        return whole(seed, shape, dtype) * (size[0] * size[1])

    compare(name, (size, stride, padding), shape, "numpy", "float64", draw=draw, tolerance=0, layout=layout)


@on("cpu")
@pytest.mark.parametrize(
    ("name", "arguments", "shape", "layout"),
    [
        ("Conv2d", (1, 16, 3, 1, 1), (3, 1, 28, 28), "NCHW"),
        ("Conv2d", (5, 19, (2, 3), (3, 2), (2, 1), (2, 3)), (3, 5, 11, 13), "NHWC"),
        ("Conv2d", (4, 3, 1, 3, 2), (2, 4, 5, 7), "NCHW"),
        ("MaxPool2d", ((3, 4), (2, 1), (1, 2)), (3, 17, 11, 13), "NHWC"),
    ],
)
def test_compiled_windows_are_exact_on_small_integers(device, name, arguments, shape, layout):
    compare(name, arguments, shape, device, draw=whole, tolerance=0, layout=layout)


@on("numpy", "cpu")
@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("Linear", (2053, 3), (2, 2053)),
        ("Linear", (3, 2053), (2, 3)),
        ("Linear", (3, 2), (2053, 3)),
        ("Conv2d", (229, 2, 3), (2, 229, 4, 4)),
        ("Conv2d", (2, 229, 3), (2, 2, 4, 4)),
        ("Conv2d", (2, 3, 3), (5, 2, 23, 23)),
    ],
)
def test_each_product_may_be_deep_enough_to_be_split(device, name, arguments, shape):
    compare(name, arguments, shape, device, draw=whole, tolerance=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_split_16_bit_convolution_agrees(dtype):
    compare("Conv2d", (229, 3, 3), (2, 229, 5, 5), "numpy", dtype)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(5,), (1, 5), (2, 3, 4, 5), (0, 5)])
def test_linear_takes_any_leading_axes(shape, bias):
    compare_layers(nn.Linear(5, 3, bias, device="numpy"), their("Linear", 5, 3, bias), shape, "numpy")


@pytest.mark.parametrize("name", LAYERS)
def test_an_empty_batch_gives_empty_results_and_zero_gradients(name):
    arguments, shape = LAYERS[name]
    compare(name, arguments, (0, *shape[1:]), "numpy")


@pytest.mark.parametrize("axis", [0, 1, -2, 2])
@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax"])
def test_softmax_takes_any_axis(name, axis):
    compare(name, (axis,), (3, 5, 7), "numpy", "float64")


@pytest.mark.parametrize("name", LAYERS)
def test_strided_arrays_give_what_dense_ones_do_and_stay_unchanged(name):
    arguments, shape = LAYERS[name]
    layer = getattr(nn, name)(*arguments, **({"device": "numpy"} if name in ("Linear", "Conv2d") else {}))
    for parameter in layer.parameters().values():
        parameter.copy_from(whole(2, parameter.shape))
    x = whole(0, shape)
    gradient = whole(1, layer(Matrix(x, device="numpy")).shape)
    expected = both_passes(layer, x, gradient, "numpy")
    views = [Matrix(array[::-1].T, device="numpy").T[::-1] for array in (x, gradient)]
    assert_same_bits(layer(views[0]).numpy(), expected[0])
    assert_same_bits(layer.backward(views[1]).numpy(), expected[1])
    assert_same_bits(views[0].numpy(), x)
    assert_same_bits(views[1].numpy(), gradient)


@on("numpy", "cpu")
@pytest.mark.parametrize("name", ["ReLU", "LeakyReLU", "Sigmoid", "Tanh"])
def test_activations_of_zeros_extremes_and_nan(device, name):
    x, gradient = np.array([0.0, -0.0, 1e4, -1e4, np.inf, -np.inf, np.nan]), np.arange(1.0, 8)
    ours, theirs = both_passes(getattr(nn, name)(), x, gradient, device), their_passes(their(name), x, gradient)
    assert np.isnan(ours[0][-1])
    for got, expected in zip(ours, theirs):
        np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
        assert_close(got[~np.isnan(expected)], expected[~np.isnan(expected)], rtol=1e-6)


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax"])
def test_softmax_of_huge_and_masked_scores(name):
    x, gradient = np.array([[1e4, 1e4 - 1, -1e4], [0, -np.inf, 1]]), normal(0, (2, 3))
    ours, theirs = both_passes(getattr(nn, name)(), x, gradient, "numpy"), their_passes(their(name, -1), x, gradient)
    assert_close(ours[0], theirs[0], rtol=1e-6)
    assert_close(ours[1], theirs[1], atol=1e-6)


def test_log_softmax_of_more_classes_than_float16_can_count():
    assert_close(nn.LogSoftmax()(Matrix.zeros((1, 70_000), "float16", "numpy")).numpy(), -np.log(70_000), rtol=1e-3)


@on("numpy", "cpu")
@pytest.mark.parametrize("place", range(4))
def test_nan_wins_its_own_window_only_and_takes_the_gradient(device, place):
    x = np.array([[[[1, 9, 5, 5], [np.inf, 2, 5, 5]]]])
    x[0, 0, place // 2, place % 2] = np.nan
    y, gradient = both_passes(nn.MaxPool2d(2), x, [[[[3, 7]]]], device)
    assert np.isnan(y[0, 0, 0, 0]) and y[0, 0, 0, 1] == 5
    assert_close(gradient, their_passes(their("MaxPool2d", 2), x, [[[[3, 7]]]])[1])


def test_an_infinite_gradient_reaches_the_winner_only():
    _, gradient = both_passes(nn.MaxPool2d(2), [[[[1, 2], [4, 3]]]], [[[[np.inf]]]], "numpy")
    assert gradient.tolist() == [[[[0, 0], [np.inf, 0]]]]


def test_padding_never_beats_a_negative_value():
    x = -1e30 * np.arange(1.0, 10).reshape(1, 1, 3, 3)
    ours = both_passes(nn.MaxPool2d(3, 1, 1), x, x, "numpy")
    for got, expected in zip(ours, their_passes(their("MaxPool2d", 3, 1, 1), x, x)):
        assert_close(got, expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", [(13, 5), (4, 5, 7), (3, 5, 4, 6)])
def test_batch_norm_agrees_in_both_modes(shape, layout, dtype):
    compare_batch_norm(shape, "numpy", dtype, layout)


@on("cpu")
def test_compiled_batch_norm_agrees_in_both_modes(device):
    compare_batch_norm((3, 5, 9, 11), device, "float32", "NHWC")


def test_batch_norm_over_several_chunks():
    compare_batch_norm((3, 5, 53, 59), "numpy", "float32", "NCHW")


def compare_batch_norm(shape, device, dtype, layout):
    ours = nn.BatchNorm(5, 1e-2, 0.3, layout=layout, device="numpy")
    theirs = their("BatchNorm2d" if len(shape) == 4 else "BatchNorm1d", 5, 1e-2, 0.3)

    def draw(seed, shape, dtype):
        return (2 * normal(seed, shape, "float64") + 1).astype(dtype)

    for mode in (True, False):
        compare_layers(ours.train(mode), theirs.train(mode), shape, device, dtype, draw=draw, layout=layout)
        for name in ("running_mean", "running_var"):
            assert_matches(getattr(ours, name), getattr(theirs, name), dtype if dtype == "float64" else "float32")
        assert ours.num_batches_tracked.item() == theirs.num_batches_tracked.item() == 2


def test_batch_norm_keeps_a_small_spread_around_a_large_mean():
    x = normal(0, (1000, 2)) + 1e4
    assert_close(nn.BatchNorm(2, device="numpy")(x).numpy().std(0), 1, rtol=1e-3)


def test_batch_norm_goes_back_in_the_mode_of_its_forward_pass():
    layer, x, gradient = nn.BatchNorm(3, device="numpy"), normal(0, (7, 3)), normal(1, (7, 3))
    expected = both_passes(layer, x, gradient, "numpy")[1]
    assert_same_bits(layer.eval().backward(gradient).numpy(), expected)


def test_a_whole_network_agrees_and_its_weights_load_both_ways():
    def network(make, norm):
        parts = [("Conv2d", 2, 4, 3, 1, 1), ("ReLU",), (norm, 4), ("MaxPool2d", 2), ("Conv2d", 4, 3, 2), ("Tanh",)]
        parts += [("AvgPool2d", 2, 1), ("Flatten",), ("Linear", 18, 5)]
        return [make(*part) for part in parts]

    def make(name, *arguments):
        weighted = name in ("Conv2d", "Linear", "BatchNorm")
        return getattr(nn, name)(*arguments, **({"device": "numpy", "dtype": "float64"} if weighted else {}))

    ours, theirs = nn.Sequential(*network(make, "BatchNorm")), their("Sequential", *network(their, "BatchNorm2d"))
    assert [(k, v.shape) for k, v in ours.state_dict().items()] == [
        (k, v.shape) for k, v in theirs.state_dict().items()
    ]
    assert list(ours.parameters()) == [name for name, _ in theirs.named_parameters()]
    x = normal(0, (3, 2, 8, 10), "float64")
    theirs(tensor(x))
    ours.load_state_dict(theirs.state_dict())
    assert_matches(ours.eval()(x), theirs.eval()(tensor(x)), "float64")
    # Rounding errors grow through nine layers.
    compare_layers(ours.train(), theirs.train(), x.shape, "numpy", "float64", tolerance=1e-12)


@pytest.mark.parametrize("channels", [2, 2100], ids=["one sum", "a sum in parts"])
def test_a_convolutions_replaced_bias_is_read_as_it_is_or_refused(channels):
    layer, x = nn.Conv2d(channels, 3, 1, device="numpy"), Matrix.ones((1, channels, 1, 1), device="numpy")
    layer.weight[...] = 1
    for dtype in ("float64", "float16"):
        layer.bias = tercet.Parameter(np.arange(3.0), dtype, "numpy")
        assert layer(x).dtype == "float32" and layer(x).reshape(3).tolist() == [channels + n for n in range(3)]
    for length, device, message in (
        (2, "numpy", r"the bias: got shape \(2,\)"),
        (3, "cpu", "bias is on device cpu"),
    ):
        layer.bias = tercet.Parameter(np.ones(length), "float32", device)
        with pytest.raises(ValueError, match=message):
            layer(x)
