import numpy as np
import pytest

import tercet
from tercet import Matrix, nn
from tests.arrays import FLOATS, assert_close, normal
from tests.backends import need, on
from tests.nn.comparing import assert_matches, tensor, their

CLASSIFYING = ["NLLLoss", "CrossEntropyLoss"]
LOSSES = {"NLLLoss": {}, "CrossEntropyLoss": {}, "MSELoss": {}, "BCELoss": {}, "HuberLoss": {"delta": 0.7}}


def data(name, dtype, shape=(37, 11)):
    rng = np.random.default_rng(1)
    if name in CLASSIFYING:
        return (normal(0, shape, "float64") - 3).astype(dtype), rng.integers(0, shape[1], shape[0])
    if name == "BCELoss":
        return rng.uniform(0.01, 0.99, shape).astype(dtype), rng.random(shape).astype(dtype)
    return normal(0, shape, dtype), normal(1, shape, dtype)


def compare(name, x, target, device="numpy"):
    ours, prediction = getattr(nn, name)(**LOSSES[name]), tensor(x).requires_grad_()
    labels = tensor(target).long() if name in CLASSIFYING else tensor(target)
    expected = their(name, **LOSSES[name])(prediction, labels)
    expected.backward()
    loss = ours(Matrix(x, device=device), Matrix(target, device=device))
    assert_matches(loss, expected, "float64" if x.dtype == np.float64 else "float32")
    assert_matches(ours.backward(), prediction.grad, x.dtype.name)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_agrees_with_pytorch(name, dtype):
    compare(name, *data(name, dtype))


@on("cpu")
@pytest.mark.parametrize("name", LOSSES)
def test_a_compiled_loss_agrees_with_pytorch(device, name):
    compare(name, *data(name, "float32"), device)


@pytest.mark.parametrize("shape", [(1, 2), (3, 300), (1031, 10)])
@pytest.mark.parametrize("name", LOSSES)
def test_one_sample_and_several_chunks(name, shape):
    compare(name, *data(name, "float32", shape))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_narrow_labels_for_more_classes_than_they_can_count(dtype):
    compare("CrossEntropyLoss", normal(0, (3, 300)), np.array([0, 127, 44], dtype))


@pytest.mark.parametrize("dtype", ["bool", "int64", "float64"])
def test_targets_of_another_dtype_are_converted(dtype):
    compare("BCELoss", np.array([0.25, 0.5, 0.875], "float32"), np.array([1, 0, 1], dtype))


@pytest.mark.parametrize("name", CLASSIFYING)
def test_huge_scores_and_masked_classes(name):
    compare(name, np.array([[-1e4, 1e4, 0], [-np.inf, -1, -2]], "float32"), np.array([0, 2]))


@pytest.mark.parametrize("target", [0, 1])
@pytest.mark.parametrize("p", [0, 1e-30, 1e-9, 1 - 2.0**-24, 1])
def test_binary_cross_entropy_at_the_ends(p, target):
    compare("BCELoss", np.array([p], "float32"), np.array([target], "float32"))


def test_huber_on_its_corners():
    compare("HuberLoss", np.array([-0.7, 0, 0.7, 1e200]), np.zeros(4))


@pytest.mark.parametrize("p", [-0.1, 1.1])
@pytest.mark.parametrize("target", [0.0, 1.0])
def test_what_is_no_probability_gives_nan(p, target):
    assert np.isnan(nn.BCELoss()(Matrix([p], device="numpy"), np.array([target])).item())


@pytest.mark.parametrize("name", LOSSES)
def test_nan_reaches_the_loss(name):
    x, target = data(name, "float32")
    x[5] = np.nan
    assert np.isnan(getattr(nn, name)()(Matrix(x, device="numpy"), target).item())


@pytest.mark.parametrize("label", [-1, 3])
@pytest.mark.parametrize("name", CLASSIFYING)
def test_a_label_out_of_range_raises_in_a_replay_too(name, label):
    loss, x, labels = getattr(nn, name)(), Matrix.zeros((2, 3), device="numpy"), Matrix([0, label], device="numpy")
    with pytest.raises(IndexError, match=f"target: got {label}, expected values from 0 to 2"):
        loss(x, labels)
    replayed = tercet.jit(loss)
    for _ in range(2):
        replayed(x, labels * 0)
    with pytest.raises(IndexError, match=f"target: got {label}, expected values from 0 to 2"):
        replayed(x, labels)


@pytest.mark.parametrize(
    ("name", "shape", "target", "error", "message"),
    [
        ("MSELoss", (4, 1), np.zeros(4), ValueError, r"target: got shape \(4,\), expected \(4, 1\)"),
        ("MSELoss", (0, 2), np.zeros((0, 2)), ValueError, "at least one element"),
        ("MSELoss", (2,), [0, 1], TypeError, "target: got list"),
        ("NLLLoss", (4,), np.zeros(4, int), ValueError, r"expected \(N, classes\)"),
        ("NLLLoss", (0, 3), np.zeros(0, int), ValueError, "neither 0"),
        ("CrossEntropyLoss", (4, 3), np.zeros((4, 1), int), ValueError, r"expected \(4,\)"),
        ("CrossEntropyLoss", (4, 3), np.zeros(4), TypeError, "target: got .*float64"),
    ],
)
def test_bad_input_is_refused(name, shape, target, error, message):
    with pytest.raises(error, match=message):
        getattr(nn, name)()(Matrix.zeros(shape, device="numpy"), target)


@pytest.mark.parametrize("name", LOSSES)
def test_backward_needs_a_forward_pass(name):
    with pytest.raises(RuntimeError, match="before its forward pass"):
        getattr(nn, name)().backward()


def test_targets_may_be_pytorch_tensors():
    loss = nn.CrossEntropyLoss()(Matrix.zeros((2, 4), device="numpy"), need("torch").tensor([3, 0]))
    assert_close(loss.item(), np.log(4), rtol=1e-6)
