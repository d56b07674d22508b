"""Reductions, weights, ignored labels, smoothing and sequences, against PyTorch."""

import pickle

import numpy as np
import pytest

import tercet
from tercet import Matrix, nn
from tests.arrays import FLOATS, assert_same_bits, normal
from tests.backends import need
from tests.nn.comparing import assert_matches, tensor, their

HERE = {"device": "numpy"}
RANDOM = np.random.default_rng(0)
WEIGHT, CHANCES = RANDOM.uniform(0.5, 2, 11), RANDOM.uniform(0.01, 0.99, (2, 37, 11)).astype("float32")
SCORES, SEQUENCES = normal(0, (37, 11)), normal(1, (4, 11, 3, 5))
LABELS, TOKENS = RANDOM.integers(0, 11, 37), RANDOM.integers(0, 11, (4, 3, 5))
CASES = [
    ("MSELoss", {}, SCORES, CHANCES[0]),
    ("L1Loss", {}, SCORES, CHANCES[0]),
    ("HuberLoss", {"delta": 0.7}, SCORES, CHANCES[0]),
    ("BCELoss", {}, *CHANCES),
    ("BCELoss", {"weight": WEIGHT}, *CHANCES),
    ("BCEWithLogitsLoss", {}, SCORES, CHANCES[0]),
    ("BCEWithLogitsLoss", {"weight": CHANCES[1, :, :1], "pos_weight": WEIGHT}, SCORES, CHANCES[0]),
    ("NLLLoss", {}, SCORES - 3, np.where(LABELS < 3, -100, LABELS)),
    ("NLLLoss", {"weight": WEIGHT, "ignore_index": 2}, SEQUENCES - 3, TOKENS),
    ("CrossEntropyLoss", {}, SEQUENCES, np.where(TOKENS < 3, -100, TOKENS)),
    ("CrossEntropyLoss", {"ignore_index": 0}, SCORES, LABELS),
    ("CrossEntropyLoss", {"weight": WEIGHT}, SCORES, LABELS),
    ("CrossEntropyLoss", {"label_smoothing": 0.2}, SEQUENCES, TOKENS),
    ("CrossEntropyLoss", {"weight": WEIGHT, "label_smoothing": 0.2, "ignore_index": 5}, SCORES, LABELS),
    ("CrossEntropyLoss", {}, SCORES, CHANCES[0]),
    ("CrossEntropyLoss", {"weight": WEIGHT, "label_smoothing": 0.2}, SEQUENCES, np.abs(SEQUENCES[::-1])),
]


def compare(name, options, x, target):
    prediction = tensor(x).requires_grad_()
    named = {key: tensor(value) if isinstance(value, np.ndarray) else value for key, value in options.items()}
    expected = their(name, **named)(prediction, tensor(target).long() if target.dtype.kind == "i" else tensor(target))
    expected.sum().backward()
    loss = getattr(nn, name)(**named)
    assert_matches(loss(Matrix(x, **HERE), target), expected, "float64" if x.dtype == np.float64 else "float32")
    assert_matches(loss.backward(), prediction.grad, x.dtype.name)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("name", "options", "x", "target"), CASES, ids=lambda x: x if isinstance(x, str) else "")
def test_a_loss_agrees_with_pytorch(name, options, x, target, reduction):
    for dtype in FLOATS:
        compare(name, options | {"reduction": reduction}, x.astype(dtype), target)


@pytest.mark.parametrize("target", [0.0, 0.25, 1.0])
def test_logits_at_zero_and_far_from_it(target):
    compare("BCEWithLogitsLoss", {"reduction": "none"}, np.array([-1e4, -30, 0, 30, 1e4], "f4"), np.full(5, target))


def test_a_confident_logit_keeps_its_digits():
    assert nn.BCEWithLogitsLoss()(Matrix([-40], "float32", **HERE), np.zeros(1)).item() == pytest.approx(
        np.exp(-40), rel=1e-6, abs=0
    )


def test_weighted_classes_may_be_ruled_out():
    compare("CrossEntropyLoss", {"weight": WEIGHT[:3]}, np.array([[-np.inf, 1, 2]], "f4"), np.array([1]))


@pytest.mark.parametrize("options", [{}, {"weight": WEIGHT}, {"label_smoothing": 0.1}])
def test_with_every_label_ignored_the_loss_and_its_gradient_are_zero(options):
    loss = nn.CrossEntropyLoss(**options)
    assert loss(Matrix(SCORES, **HERE), np.full(37, -100)).item() == 0 and not loss.backward().numpy().any()


def test_ignored_labels_and_sequences_change_no_bit_of_the_other_gradients():
    def gradient(x, labels):
        (loss := nn.CrossEntropyLoss())(Matrix(x, **HERE), labels)
        return loss.backward().numpy()

    plain = gradient(SCORES[:36], LABELS[:36])
    assert_same_bits(gradient(SCORES, np.append(LABELS[:36], -100))[:36], plain)
    turned = gradient(SCORES[:36].reshape(4, 9, 11).swapaxes(1, 2), LABELS[:36].reshape(4, 9))
    assert_same_bits(turned.swapaxes(1, 2).reshape(36, 11), plain)


@pytest.mark.parametrize("options", [{}, {"weight": [1, 2, 3]}, {"reduction": "sum"}])
def test_a_bad_label_beside_an_ignored_one_raises_in_a_replay_too(options):
    loss, x, labels = nn.NLLLoss(**options), Matrix.zeros((2, 3), **HERE), Matrix([-100, 3], **HERE)
    with pytest.raises(IndexError, match="target: got 3, expected values from 0 to 2"):
        loss(x, labels)
    replayed = tercet.jit(loss)
    for _ in range(2):
        replayed(x, labels * 0)
    with pytest.raises(IndexError, match="target: got 3, expected values from 0 to 2"):
        replayed(x, labels)


def test_weights_are_copied_follow_the_prediction_and_can_be_replaced():
    weight = need("torch").tensor([1.0, 2.0])
    loss, labels = nn.NLLLoss(weight, reduction="sum"), np.array([1])
    weight[1] = 9

    def value(dtype):
        return loss(Matrix([[0, -1]], dtype, "numpy"), labels)

    assert [(value(dtype).item(), value(dtype).dtype.name) for dtype in FLOATS if "16" not in dtype] == [
        (2, dtype) for dtype in FLOATS if "16" not in dtype
    ]
    assert b"numpy" not in pickle.dumps(loss) and pickle.loads(pickle.dumps(loss)).weight == (1, 2)
    for loss.weight, expected in (((1, 3), 3), (np.array([1, 4]), 4), ([1, 5], 5), (None, 1)):
        assert value("float32").item() == expected


def test_a_subclass_that_skips_the_constructor_keeps_the_options_names_for_itself():
    class Scaled(nn.CrossEntropyLoss):
        def __init__(self):
            self.weight, self.reduction, self.label_smoothing = 2.0, "sum", 0.5

        def forward(self, prediction, target):
            return self.weight * super().forward(prediction, target)

    x = Matrix(SCORES, **HERE)
    assert Scaled()(x, LABELS).item() == 2 * nn.CrossEntropyLoss()(x, LABELS).item()


@pytest.mark.parametrize(
    ("make", "target", "error", "message"),
    [
        (lambda: nn.L1Loss(reduction="max"), None, ValueError, "reduction: got 'max'"),
        (lambda: nn.MSELoss(size_average=False), None, TypeError, "size_average"),
        (lambda: nn.NLLLoss([[1]]), None, ValueError, "weight: got shape .* one number for each class"),
        (lambda: nn.NLLLoss([1, np.nan]), None, ValueError, "weight: got nan"),
        (lambda: nn.NLLLoss("heavy"), None, TypeError, "weight: got"),
        (lambda: nn.NLLLoss(ignore_index=None), None, TypeError, "ignore_index: got None"),
        (lambda: nn.CrossEntropyLoss(label_smoothing=1.5), None, ValueError, "label_smoothing: got 1.5"),
        (lambda: nn.NLLLoss([1, 2]), LABELS, ValueError, r"weight: got shape \(2,\), expected \(11,\)"),
        (nn.NLLLoss, CHANCES[0], ValueError, r"target: got shape \(37, 11\), expected \(37,\)"),
        (nn.CrossEntropyLoss, np.ones((37, 11), int), ValueError, r"or floats of shape \(37, 11\)"),
        (lambda: nn.CrossEntropyLoss(ignore_index=1), CHANCES[0], ValueError, "ignore_index: got 1"),
        (lambda: nn.BCEWithLogitsLoss(pos_weight=[1, 2]), CHANCES[0], ValueError, "pos_weight: .* not broadcast"),
        (lambda: nn.BCELoss(CHANCES), CHANCES[0], ValueError, "weight: .* not broadcast"),
    ],
)
def test_bad_arguments_and_input_are_refused(make, target, error, message):
    with pytest.raises(error, match=message):
        make()(Matrix(SCORES, **HERE), target)
