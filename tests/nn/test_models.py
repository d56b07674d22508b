"""Names, state, modes, moving, looking inside, descriptions and bad input."""

import io
import json

import numpy as np
import pytest

import tercet
from tercet import Matrix, Parameter, nn
from tercet.matrix.ops import products
from tercet.nn.building import MAX_DEPTH, build_layer, build_loss, describe
from tercet.train.step import TrainingStep
from tests.arrays import assert_close, assert_same_bits, normal
from tests.backends import on

HERE = {"device": "numpy"}
X = normal(0, (4, 2, 6, 6))


def network():
    features = nn.Sequential(nn.Conv2d(2, 3, 3, **HERE), nn.BatchNorm(3, **HERE), nn.ReLU(), nn.Dropout(0.25))
    return nn.Sequential(features=features, flat=nn.Flatten(), fc=nn.Linear(48, 5, False, **HERE)).initialize(0)


def values(model):
    return {name: (array.dtype, array.numpy().tobytes()) for name, array in model.state_dict().items()}


class Holder(nn.Layer):
    def __init__(self, **attributes):
        vars(self).update(attributes)


def parameter():
    return Parameter.ones(2, **HERE)


class HalfSquares(nn.Loss):
    def forward(self, prediction, _):
        return (prediction * prediction).sum() / 2


def trained(model):
    """One step that changes nothing, in which the gradient of the output is the output."""
    TrainingStep(model, HalfSquares(), tercet.optim.SGD(model.parameters(), 0))(X, np.zeros(len(X)))


def test_names_and_access():
    model = network()
    trained = ["features.0.weight", "features.0.bias", "features.1.weight", "features.1.bias", "fc.weight"]
    model(X)
    assert list(model.parameters()) == trained
    assert model.state_dict()["features.1.running_var"] is model.features[1].running_var
    assert model.fc is model["fc"] is model[-1] is model.layers()["fc"] is list(model)[len(model) - 1]
    assert "\n        3: Dropout(p=0.25)\n" in repr(model)


def test_parameters_and_layers_are_found_in_nested_containers_and_move():
    first, blocks = parameter(), [[nn.ReLU(), nn.Linear(2, 2, False, **HERE)]]
    model = Holder(first=first, kept=(1, first), more={"a": [parameter()]}, blocks=blocks, _fixed=parameter())
    assert list(model.parameters()) == ["first", "more.a.0", "blocks.0.1.weight"]
    model.to(dtype="float64")
    assert [p.dtype.name for p in (*model.parameters().values(), model._fixed)] == ["float64"] * 4
    assert model.kept[1] is model.first and model.blocks is blocks


def test_buffers_are_saved_but_not_trained():
    model = Holder(buffers=("total", "absent"), total=Matrix.zeros(2, **HERE), absent=None)
    assert (list(model.state_dict()), model.parameters()) == (["total"], {})
    model.total = np.zeros(2)
    with pytest.raises(TypeError, match="the buffer 'total'"):
        model.state_dict()


def test_modes_reach_every_layer():
    model = network()
    assert {layer.training for layer in model.eval().layers().values()} == {False}
    before = values(model)
    assert_same_bits(model(X).numpy(), model(X).numpy())
    assert values(model) == before
    assert {layer.training for layer in model.train().layers().values()} == {True}
    assert np.abs(model(X).numpy() - model(X).numpy()).max() > 0


@pytest.mark.parametrize("kind", [nn.Sequential, nn.Linear, nn.Conv2d, nn.LeakyReLU])
def test_a_subclass_may_change_backward_alone(kind):
    """Training skips the first layer's input gradient, and must not skip the subclass with it."""

    class Doubled(kind):
        def backward(self, gradient):
            return super().backward(gradient * 2)

    def passes(make):
        arguments = {nn.Sequential: [nn.Linear(6, 6, **HERE)], nn.Linear: [6, 6], nn.Conv2d: [2, 2, 1]}
        layer = make(*arguments.get(kind, []), **(HERE if kind in (nn.Linear, nn.Conv2d) else {}))
        layers = [nn.Linear(6, 6, **HERE), layer] if kind is nn.LeakyReLU else [layer]
        model = nn.Sequential(nn.Tanh(), *layers).initialize(0)
        y = model(X)
        trained(model)
        return y.numpy(), next(iter(model.parameters().values())).grad.numpy()

    (y, gradient), (same, doubled) = passes(kind), passes(Doubled)
    assert np.abs(gradient).min() > 0
    assert_same_bits(same, y)
    assert_same_bits(doubled, 2 * gradient)


def test_skipping_the_input_gradient_changes_no_other():
    whole, short = network(), network()
    whole.backward(whole(X))
    trained(short)
    for name, array in whole.parameters().items():
        assert_same_bits(short.parameters()[name].grad.numpy(), array.grad.numpy())


def test_a_host_array_goes_to_the_device_of_the_weights():
    model = nn.Sequential(nn.Flatten(), nn.Linear(72, 2, **HERE))
    assert model(X).device is tercet.get_device("numpy")
    assert isinstance(nn.Sequential()(X), Matrix)


@on("cuda")
def test_reproducible_weights_rule_out_a_vendors_product_for_their_gradient(device, monkeypatch):
    asked = []
    monkeypatch.setattr("tercet.matrix.ops.products._VENDOR_PRODUCTS", 0)
    monkeypatch.setattr(type(device), "gemm", lambda *operands: asked.append(operands))
    for is_reproducible, rows in ((True, 41), (False, 43)):
        layer = nn.Linear(19, 7, device=tercet.get_device(device, reproducible=is_reproducible))
        layer(Matrix(normal(0, (rows, 19)), device=device))
        layer.backward(Matrix(normal(1, (rows, 7)), device=device))
        assert len(asked) == (0 if is_reproducible else 3)
    products._plan_matmul.cache_clear()


def test_state_is_loaded_in_place_and_converted():
    model, source = network(), network().initialize(1)
    source(X)
    weight = model.fc.weight
    model.load_state_dict({name: array.numpy().astype("float64") for name, array in source.state_dict().items()})
    assert values(model) == values(source)
    assert model.fc.weight is weight


def test_a_model_goes_through_a_file(tmp_path):
    model, source = network(), network().initialize(1)
    source(X)
    tercet.save(tmp_path / "model.safetensors", model=source)
    tercet.load(tmp_path / "model.safetensors", model=model)
    assert values(model) == values(source)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda state: state.pop("fc.weight"), ValueError, "missing: 'fc.weight'"),
        (lambda state: state.update(extra=np.zeros(1)), ValueError, "unexpected: 'extra'"),
        (lambda state: state.update({"fc.weight": np.zeros((48, 5))}), ValueError, r"got shape \(48, 5\)"),
        (lambda state: state.update({"fc.weight": np.zeros((5, 48), complex)}), TypeError, "complex"),
    ],
)
def test_state_that_does_not_fit_changes_nothing(change, error, message):
    model, state = network(), network().initialize(1).state_dict()
    change(state)
    with pytest.raises(error, match=message):
        model.load_state_dict(state)
    assert values(model) == values(network())


@on("cpu", "pocl")
def test_a_model_moves_with_its_values(device):
    model = network().to(device)
    arrays = [*model.state_dict().values(), *(p.grad for p in model.parameters().values())]
    assert all(array.device is device for array in arrays)
    assert values(model) == values(network())
    assert_same_bits(model.to("numpy")(X).numpy(), network()(X).numpy())


def test_only_floats_are_converted_and_only_where_they_differ():
    model = network()
    weight = model.fc.weight
    assert model.to("numpy", "float32").fc.weight is weight
    model.to(dtype="bfloat16")
    assert {array.dtype.name for name, array in model.state_dict().items() if "running" not in name} == {
        "bfloat16",
        "int64",
    }
    assert_same_bits(model.fc.weight.numpy(), weight.numpy().astype("bfloat16"))
    assert model(X.astype("bfloat16")).dtype.name == "bfloat16"


@on("rusticl")
def test_a_move_that_fails_changes_nothing(device):
    model = nn.Sequential(nn.Linear(2, 2, **HERE), nn.Linear(2, 2, dtype="float64", **HERE))
    if device.info.float64:
        pytest.skip("it has float64")
    with pytest.raises(TypeError, match="float64"):
        model.to(device)
    assert {array.device.info.name for array in model.state_dict().values()} == {"numpy"}


@on("numpy", "cuda")
@pytest.mark.parametrize(("kind", "arguments"), [(nn.Linear, (7, 5)), (nn.Conv2d, (2, 3, 2)), (nn.BatchNorm, (5,))])
def test_weights_biases_and_their_gradients_are_each_loaded_read_and_summarised(device, kind, arguments):
    layer = kind(*arguments, **HERE).to(device)
    arrays = [layer.weight, layer.bias, layer.weight.grad, layer.bias.grad]
    contents = [normal(seed, array.shape) for seed, array in enumerate(arrays)]
    for number, (array, content) in enumerate(zip(arrays, contents)):
        array.copy_from(io.BytesIO(content.tobytes()) if number % 3 else content)
    for array, content in zip(arrays, contents):
        array.copy_to(stream := io.BytesIO())
        array.copy_to(out := np.empty_like(content))
        assert stream.getvalue() == out.tobytes() == content.tobytes()
        x = content.astype("float64")
        assert_close(array.stats(), [x.min(), x.max(), x.mean(), abs(x).sum(), np.linalg.norm(x)], rtol=1e-6, atol=1e-7)


def test_a_gradient_is_the_gradient_and_not_the_weight():
    layer = nn.Linear(2, 1, **HERE)
    layer.weight.copy_from([10, 20])
    layer.bias.copy_from([30])
    gradient = layer.weight.grad
    assert gradient.tolist() == [[0, 0]]
    assert layer(np.array([[3, -4]], "float32")).tolist() == [[-20]]
    layer.backward(np.array([[2]], "float32"))
    assert layer.weight.grad is gradient
    assert (gradient.stats(), layer.bias.grad.tolist(), layer.weight.tolist()) == ((-8, 6, -1, 14, 10), [2], [[10, 20]])
    layer.weight.grad = None
    layer.backward(np.array([[1]], "float32"))
    assert layer.weight.grad.tolist() == [[3, -4]]


def test_a_description_builds_the_same_network():
    images = nn.Sequential(
        nn.Conv2d(6, 3, (1, 2), (1, 2), (2, 3), (2, 1), bias=False, layout="NHWC", **HERE),
        nn.BatchNorm(3, 0.1, 0.5, layout="NHWC", **HERE),
        nn.MaxPool2d(3, 1, 1, layout="NHWC"),
        nn.AvgPool2d(2, layout="NHWC"),
    )
    activations = nn.LeakyReLU(0.3), nn.ReLU(), nn.Sigmoid(), nn.Tanh(), nn.Softmax(0), nn.LogSoftmax(1)
    model = nn.Sequential(images, *activations, nn.Flatten(), drop=nn.Dropout(0.1), self=nn.Linear(27, 2, **HERE))
    model.to(dtype="float64")
    built = build_layer(json.loads(json.dumps(describe(model))), tercet.get_device("numpy"), lambda *_: None)
    assert repr(built) == repr(model)
    assert_same_bits(*(one.initialize(3)(X.astype("float64")).numpy() for one in (built, model)))


@pytest.mark.parametrize("loss", [nn.NLLLoss(), nn.CrossEntropyLoss(), nn.MSELoss(), nn.BCELoss(), nn.HuberLoss(0.3)])
def test_a_description_builds_the_same_loss(loss):
    built = build_loss(json.loads(json.dumps(describe(loss))))
    assert (type(built), vars(built)) == (type(loss), vars(loss))


def test_a_users_class_has_no_description_even_under_a_known_name():
    with pytest.raises(TypeError, match="data, not code"):
        describe(nn.Sequential(type("ReLU", (nn.ReLU,), {})()))


def chain(*pairs):
    return {"type": "Sequential", "layers": list(pairs)}


def nested(depth):
    return chain(["0", nested(depth - 1)]) if depth else {"type": "ReLU"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "the network: got None"),
        ("ReLU", "expected a dict"),
        ({"type": "MSELoss"}, "got 'MSELoss'"),
        ({"type": ["ReLU"]}, "expected a dict whose type"),
        ({"type": "ReLU", "inplace": True}, r"the network \(ReLU\)"),
        ({"type": "Linear", "in_features": 2}, "out_features"),
        ({"type": "Linear", "in_features": 2, "out_features": 2, "dtype": "int8"}, "int8"),
        ({"type": "Sequential"}, r"\[name, layer\] pairs"),
        (chain([0, nested(0)]), r"\[name, layer\] pairs"),
        (chain(["a", nested(0)], ["a", nested(0)]), "one name for two layers"),
        (chain(["a.b", nested(0)]), "without a dot"),
        (chain(["drop", {"type": "Dropout", "p": 2}]), r"layer 'drop' \(Dropout\): p: got 2"),
        (nested(MAX_DEPTH + 1), "levels"),
    ],
)
def test_a_bad_description_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        build_layer(data, tercet.get_device("numpy"), lambda *_: None)


@pytest.mark.parametrize("data", [{"type": "ReLU"}, {"type": "HuberLoss", "delta": 0}, "MSELoss"])
def test_a_bad_description_of_a_loss_is_refused(data):
    with pytest.raises(ValueError, match="the loss"):
        build_loss(data)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.Linear(0, 2), ValueError, "in_features: got 0"),
        (lambda: nn.Linear(2, 2.0), TypeError, "out_features: got 2.0"),
        (lambda: nn.Linear(2, 2, "cpu"), TypeError, "bias: got 'cpu'"),
        (lambda: nn.Conv2d(1, 1, (3, 3, 3)), ValueError, "kernel_size"),
        (lambda: nn.Conv2d(1, 1, 3, stride=0), ValueError, "stride"),
        (lambda: nn.Conv2d(1, 1, 3, padding="full"), ValueError, "padding"),
        (lambda: nn.Conv2d(1, 1, 3, layout="CHW"), ValueError, "layout"),
        (lambda: nn.MaxPool2d(2, padding=2), ValueError, "at most half"),
        (lambda: nn.BatchNorm(2, momentum=None), TypeError, "momentum"),
        (lambda: nn.Dropout(np.nan), ValueError, "p: got nan"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, "expected a Layer such as"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, "expected a Layer such as"),
        (lambda: network().__setitem__("head", nn.ReLU()), KeyError, "got the name 'head'"),
        (lambda: setattr(network(), "heads", [nn.ReLU()]), AttributeError, "make a new Sequential"),
        (lambda: network().to(dtype="int32"), TypeError, "int32"),
        (lambda: network().initialize(-1), ValueError, "seed"),
        (lambda: nn.Layer()(X), NotImplementedError, "defines no forward"),
    ],
)
def test_bad_arguments_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("make", "x", "error", "message"),
    [
        (lambda: nn.Linear(5, 2, **HERE), X, ValueError, r"got shape \(4, 2, 6, 6\), expected \(\.\.\., 5\)"),
        (lambda: nn.Linear(6, 2, **HERE), X.astype("float64"), TypeError, "got dtype float64, expected float32"),
        (lambda: nn.Conv2d(3, 2, 3, **HERE), X, ValueError, r"expected \(N, 3, H, W\)"),
        (lambda: nn.Conv2d(2, 2, 3, layout="NHWC", **HERE), X, ValueError, r"expected \(N, H, W, 2\)"),
        (lambda: nn.Conv2d(2, 2, 3, dilation=3, **HERE), X, ValueError, "smaller than a window"),
        (lambda: nn.MaxPool2d(2), X[0], ValueError, r"expected \(N, C, H, W\)"),
        (lambda: nn.BatchNorm(6, **HERE), X, ValueError, r"expected \(N, 6, \.\.\.\)"),
        (lambda: nn.BatchNorm(2, **HERE), X[:1, :, 0, 0], ValueError, "several values a channel"),
        (lambda: nn.Softmax(4), X, ValueError, "out of range"),
        (nn.ReLU, X.astype("int32"), TypeError, "the input of ReLU"),
        (nn.ReLU, [1.0], TypeError, "the input of ReLU: got list"),
    ],
)
def test_bad_input_is_refused(make, x, error, message):
    with pytest.raises(error, match=message):
        make()(x)


@on("cpu")
def test_input_on_another_device_is_refused(device):
    with pytest.raises(ValueError, match="never moves implicitly"):
        network()(Matrix(X, device=device))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(6, 6, **HERE),
        lambda: nn.Conv2d(2, 2, 1, **HERE),
        lambda: nn.BatchNorm(2, **HERE),
        lambda: nn.MaxPool2d(1),
        lambda: nn.AvgPool2d(1),
        *(nn.Dropout, nn.Flatten, nn.ReLU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.Softmax, nn.LogSoftmax),
    ],
)
def test_backward_needs_a_forward_pass_and_a_gradient_like_its_output(make):
    layer, x = make(), Matrix(X, **HERE)
    with pytest.raises(RuntimeError, match="before its forward pass"):
        layer.backward(x)
    y = layer(x)
    with pytest.raises(ValueError, match=r"the gradient for \w+: got shape \(1,"):
        layer.backward(y[:1])
    with pytest.raises(TypeError, match="got dtype float64"):
        layer.backward(y.astype("float64"))
