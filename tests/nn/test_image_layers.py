"""Groups, transposed convolutions and resizing, against PyTorch."""

import numpy as np
import pytest

from tercet import Matrix, nn
from tercet.nn import functional
from tests.arrays import FLOATS, assert_close, normal
from tests.backends import need
from tests.nn.comparing import compare_layers, tensor, their

HERE = {"device": "numpy"}
LAYERS = [
    ("Conv2d", (6, 4, 3), {"groups": 2, "padding": 1}),
    ("Conv2d", (6, 9, (2, 3), (2, 1), (1, 2), (1, 2), 3, False), {}),
    ("Conv2d", (6, 6, 3, 2, 1), {"groups": 6}),
    ("Conv2d", (6, 18, (3, 2)), {"groups": 6, "dilation": 2, "bias": False}),
    ("Conv2d", (6, 2, 2), {"groups": 2}),
    ("Conv2d", (6, 5, 3), {"padding": "same", "dilation": (2, 1)}),
    ("Conv2d", (6, 6, (4, 3)), {"padding": "same", "groups": 3}),
    ("Conv2d", (6, 5, (3, 2)), {"padding": "same", "dilation": 3}),
    ("Conv2d", (6, 5, 3, 2, "valid"), {}),
    ("ConvTranspose2d", (6, 5, 3), {}),
    ("ConvTranspose2d", (6, 5, 4, 2, 1), {}),
    ("ConvTranspose2d", (6, 4, (2, 3), (3, 2), (0, 2), (2, 1), 2, False, (1, 2)), {}),
    ("ConvTranspose2d", (6, 6, 3, 1, 3), {"groups": 6, "dilation": 3, "output_padding": 2}),
    ("ConvTranspose2d", (6, 12, 1, 2), {"groups": 6}),
    ("ConvTranspose2d", (6, 2, 2, 2), {"groups": 2}),
    ("Upsample", (), {"scale_factor": (2, 3)}),
    ("Upsample", (), {"scale_factor": 1.7}),
    ("Upsample", ((5, 23),), {}),
    ("Upsample", (None, 2, "bilinear"), {}),
    ("Upsample", (None, (0.6, 1.7), "bilinear", False), {}),
    ("Upsample", ((20, 4), None, "bilinear", True), {}),
    ("Upsample", ((1, 11), None, "bilinear", True), {}),
    ("AdaptiveAvgPool2d", (1,), {}),
    ("AdaptiveAvgPool2d", ((3, None),), {}),
    ("AdaptiveAvgPool2d", ((4, 7),), {}),
    ("AdaptiveAvgPool2d", ((13, 2),), {}),
]
each_layer = pytest.mark.parametrize(("name", "arguments", "options"), LAYERS, ids=lambda x: str(x).replace(" ", ""))
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


@each_layer
@pytest.mark.parametrize(("dtype", "layout"), list(zip(FLOATS, ["NCHW", "NHWC"] * 2)))
def test_a_layer_agrees_with_pytorch(name, arguments, options, dtype, layout):
    ours = getattr(nn, name)(*arguments, **options, layout=layout, **(HERE if "Conv" in name else {}))
    compare_layers(ours, their(name, *arguments, **options), (3, 6, 9, 11), "numpy", dtype, layout=layout)


@each_layer
def test_an_empty_batch(name, arguments, options):
    layer = getattr(nn, name)(*arguments, **options, **(HERE if "Conv" in name else {}))
    y = layer(x := Matrix.zeros((0, 6, 9, 11), **HERE))
    assert y.shape[1:] == layer(Matrix.zeros((1, 6, 9, 11), **HERE)).shape[1:]
    assert layer.backward(layer(x)).shape == x.shape
    assert not any(parameter.grad.numpy().any() for parameter in layer.parameters().values())


@pytest.mark.parametrize("options", [{}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}])
def test_every_small_size_reads_the_pixels_that_pytorch_reads(options):
    theirs = need("torch").nn.functional.interpolate
    for width in (1, 2, 3, 7, 14, 26):
        x = normal(width, (1, 1, 1, width))
        sizes = [{"size": (1, length)} for length in range(1, 50)]
        for size in sizes + [{"scale_factor": (1, factor)} for factor in (1, 1.02, 1.1, 1.5, 2.7, 3, 3.3)]:
            found = functional.interpolate(Matrix(x, **HERE), **size, **options).numpy()
            assert_close(found, theirs(tensor(x).float(), **size, **options).numpy(), atol=2e-5 if options else 0)


def test_every_small_size_averages_the_windows_that_pytorch_does():
    x = normal(0, (1, 1, 12, 5), "float64")
    for count in range(1, 27):
        expected = their("AdaptiveAvgPool2d", count)(tensor(x)).numpy()
        assert_close(functional.adaptive_avg_pool2d(Matrix(x, **HERE), count).numpy(), expected, atol=1e-14)


def test_an_infinite_pixel_spoils_only_its_own_windows():
    x = Matrix.ones((1, 1, 1, 7), **HERE)
    x[..., 3] = np.inf
    assert functional.adaptive_avg_pool2d(x, (1, 3)).tolist() == [[[[1, np.inf, 1]]]]


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_image_that_keeps_its_size_is_copied(mode):
    x = Matrix.ones((1, 1, 3, 3), **HERE)
    functional.interpolate(x, scale_factor=1.1, mode=mode)[...] = 0
    assert x.min() == 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.Conv2d(6, 4, 3, groups=3), ValueError, "groups: got 3, expected a divisor of out_channels"),
        (lambda: nn.ConvTranspose2d(4, 6, 3, groups=3), ValueError, "a divisor of in_channels, which is 4"),
        (lambda: nn.Conv2d(1, 1, 3, 2, "same"), ValueError, r"stride: got \(2, 2\), expected 1"),
        (lambda: nn.Conv2d(1, 1, 3, padding_mode="reflect"), TypeError, "padding_mode"),
        (lambda: nn.ConvTranspose2d(1, 1, 3, 2, output_padding=2), ValueError, "output_padding: got 2, expected less"),
        (lambda: nn.ConvTranspose2d(1, 1, 3, padding="same"), TypeError, "padding: got 'same'"),
        (lambda: nn.ConvTranspose2d(2, 1, 1, padding=2, **HERE), ValueError, "padding: .* leaves no output"),
        (lambda: nn.ConvTranspose2d(3, 1, 1, **HERE), ValueError, r"expected \(N, 3, H, W\)"),
        (lambda: nn.Conv2d(4, 4, 1, groups=2, **HERE), ValueError, r"expected \(N, 4, H, W\)"),
        (lambda: nn.Upsample(), ValueError, "exactly one"),
        (lambda: nn.Upsample(2, 2), ValueError, "exactly one"),
        (lambda: nn.Upsample(2, mode="bicubic"), ValueError, "mode: got 'bicubic'"),
        (lambda: nn.Upsample(2, align_corners=True), ValueError, "align_corners: got True"),
        (lambda: nn.Upsample(scale_factor=0), ValueError, "scale_factor: got 0"),
        (lambda: nn.Upsample(scale_factor=0.1), ValueError, "leaves nothing"),
        (lambda: nn.Upsample(scale_factor=(1, 2, 3)), ValueError, "scale_factor: got .* a pair"),
        (lambda: nn.Upsample(scale_factor=2, recompute_scale_factor=True), TypeError, "recompute_scale_factor"),
        (lambda: nn.AdaptiveAvgPool2d(0), ValueError, "output_size: got 0"),
        (lambda: lambda x: nn.AdaptiveAvgPool2d(1)(x[0]), ValueError, r"expected \(N, C, H, W\)"),
        (lambda: lambda x: nn.Upsample(2)(x[:, :, :0]), ValueError, "at least one pixel"),
    ],
)
def test_bad_arguments_and_input_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()(Matrix.zeros((1, 2, 3, 3), **HERE))
