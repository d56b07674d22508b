"""Layers with only a forward pass, alone and among layers with a backward pass of their own."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

import tercet
from tercet import Matrix, Parameter, nn
from tests.arrays import assert_close, assert_same_bits
from tests.backends import need

HERE = {"device": "numpy", "dtype": "float64"}
X = Matrix(np.random.default_rng(0).normal(size=(5, 3)), device="numpy")


class Residual(nn.Layer):
    """Calls each of its layers twice."""

    def __init__(self, inner):
        self.inner, self.act, self.gain = inner, nn.Tanh(), Parameter.ones(3, **HERE)

    def forward(self, x):
        return x + self.act(self.inner(np.sin(self.act(self.inner(x))))) * self.gain


class Scale(nn.Layer):
    def __init__(self):
        self.weight = Parameter([0.5, -1.0, 2.0], **HERE)

    def forward(self, x):
        self.x = x
        return x * self.weight

    def backward(self, gradient):
        self.weight.grad = (gradient * self.x).sum(0)
        return gradient * self.weight


class InPlace(Scale):
    """Reuses one array for its input, overwrites what it is given, and fills the gradient that exists."""

    def __init__(self):
        super().__init__()
        self.x, self.weight.grad = Matrix.empty((5, 3), **HERE), Matrix.zeros(3, **HERE)

    def forward(self, x):
        self.x[...] = x
        x *= self.weight
        return x

    def backward(self, gradient):
        (gradient * self.x).sum(0, out=self.weight.grad)
        gradient *= self.weight
        return gradient


class ByHand(nn.Layer):
    def __init__(self, first, second):
        self.first, self.second = first, second

    def forward(self, x):
        return self.second(self.first.forward(x))

    def backward(self, gradient):
        return self.first.backward(self.second.backward(gradient))


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) ** 2


def linear():
    return nn.Linear(3, 3, **HERE)


def tied():
    model = nn.Sequential(linear(), nn.Tanh(), linear())
    model[2].weight = model[0].weight
    return model


MODELS = {
    "called twice": lambda: Residual(linear()),
    "own backward, called twice": lambda: Residual(Scale()),
    "own backward in place, called twice": lambda: nn.Sequential(
        nn.Tanh(), Residual(nn.Sequential(nn.Tanh(), InPlace()))
    ),
    "derived inside own backward": lambda: ByHand(Residual(Scale()), linear()),
    "three deep": lambda: Residual(ByHand(Residual(linear()), nn.Sigmoid())),
    "tied": tied,
    "repeated": lambda: nn.Sequential(*[nn.Sequential(linear(), nn.Tanh())] * 3),
    "a subclass's forward": lambda: Doubled(3, 3, **HERE),
    "statistics twice": lambda: nn.Sequential(
        Residual(nn.Sequential(nn.BatchNorm(3, **HERE), nn.Softmax())), nn.Dropout(0.2)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_backward_grad_and_a_session_agree_with_finite_differences(name):
    model = MODELS[name]().initialize(0)
    nn.check_gradients(model, X)
    by_grad = tercet.grad(lambda model: (model(X) ** 2).mean())(copy.deepcopy(model))
    trained = copy.deepcopy(model)
    tercet.TrainingSession(trained, nn.MSELoss(), tercet.optim.SGD(trained.parameters(), 0)).run([(X, 0 * X)])
    model.backward(model(X) * (2 / X.size))
    for key, parameter in model.parameters().items():
        for other in (by_grad[key], trained.parameters()[key].grad):
            assert_close(other.numpy(), parameter.grad.numpy(), rtol=1e-12, atol=1e-16)


def test_a_dropout_that_runs_twice_goes_backward_through_each_mask():
    nn.check_gradients(model := Residual(nn.Dropout(0.2)).initialize(0), X)

    # A session draws its second mask in another way, so its gradient is compared with its own losses.
    def first_loss(change):
        twin, losses = nn.Sequential(linear(), copy.deepcopy(model)).initialize(0), []
        twin[0].bias[1] += change
        session = tercet.TrainingSession(twin, nn.MSELoss(), tercet.optim.SGD(twin.parameters(), 0))
        session.run([(X, X)], progress=lambda *call: losses.append(call[2].item()))
        return losses[0], twin[0].bias.grad[1].item()

    assert_close((first_loss(1e-6)[0] - first_loss(-1e-6)[0]) / 2e-6, first_loss(0)[1], rtol=1e-7)


@pytest.mark.parametrize("make", [nn.ReLU, linear, lambda: Residual(linear())])
def test_a_layer_that_runs_twice_under_a_backward_of_ones_own_raises(make):
    model = ByHand(layer := make(), layer)
    model.parameters = dict
    y = model(X)
    with pytest.raises(RuntimeError, match="ran twice in one forward pass"):
        model.backward(y)


def test_what_was_right_under_a_backward_of_ones_own_still_is():
    model = ByHand(linear(), nn.ReLU())
    model(X * 2)
    y = model(X)
    assert_same_bits(model.backward(y).numpy(), model.backward(y).numpy())
    stateless = ByHand(flat := nn.Flatten(), flat)
    assert stateless.backward(stateless(X)).tolist() == X.tolist()


def test_a_built_in_layer_inside_a_derived_one_still_goes_backward_by_hand():
    class Holder(nn.Layer):
        def forward(self, x):
            return self.inner(x) + 1

    model = Holder()
    model.inner = linear()
    model(X)
    assert_close(model.inner.backward(X).numpy(), X.numpy() @ model.inner.weight.numpy(), rtol=1e-14)


def test_a_tie_that_a_backward_of_ones_own_would_overwrite_is_refused():
    model = ByHand(linear(), linear())
    model.second.weight = model.first.weight
    with pytest.raises(ValueError, match=r"'first\.weight' and 'second\.weight' are the same Parameter"):
        model.parameters()


def test_tied_weights_stay_tied(tmp_path):
    model = nn.Sequential(tied(), shared := linear(), shared).to(dtype="float32")
    assert list(model.parameters()) == ["0.0.weight", "0.0.bias", "0.2.bias", "1.weight", "1.bias"]
    assert len(model.state_dict()) == 8
    tercet.TrainingSession(model, nn.MSELoss(), tercet.optim.SGD(model.parameters())).save(tmp_path / "run")
    opened = tercet.TrainingSession.open(tmp_path / "run", device="numpy").model
    assert opened[0][0].weight is opened[0][2].weight and opened[1] is opened[2]
    with pytest.raises(ValueError, match=r"'0\.0\.weight' and '0\.2\.weight' differ"):
        model.load_state_dict(model.state_dict() | {"0.2.weight": np.zeros((3, 3))})


def test_any_inputs_and_outputs():
    class Mixed(nn.Layer):
        def __init__(self):
            self.table = Parameter(np.eye(3), **HERE)

        def forward(self, pair, ids, scale=1.0, *, name=None):
            return {"sum": (pair[0] * pair[1] + self.table[ids]) * scale, "name": name}

    layer = Mixed()
    assert layer([X, X.numpy() + 1], np.array([0, 0, 1, 1, 1]), 2.0, name="it")["name"] == "it"
    (to_first, to_second), to_ids, to_scale = layer.backward({"sum": np.ones((5, 3)), "name": None})
    assert to_ids is to_scale is None and to_second.tolist() == (2 * X).tolist() and to_first.shape == X.shape
    assert layer.table.grad[:, 0].tolist() == [4, 6, 0]
    assert nn.ReLU()(x=X).shape == X.shape


class Prepared(nn.Sequential):
    def forward(self, x):
        return super().forward(Matrix(np.median(np.asarray(x), 0, keepdims=True), device="numpy"))


def test_a_forward_pass_may_leave_tercet_until_its_gradient_is_asked_for():
    model = Prepared(linear())
    assert np.isnan(model.backward(model(X)).numpy()).all() and model[0].bias.grad.tolist() == model(X)[0].tolist()
    deeper = nn.Sequential(linear(), model)
    y = deeper(X)
    with pytest.raises(TypeError, match=r"Sequential\.backward cannot follow its forward pass: .*NumPy array"):
        deeper.backward(y)


@pytest.mark.parametrize("mode", [True, False])
def test_backward_uses_the_values_of_its_forward_pass(mode):
    layer, x = linear().train(mode), X.copy()
    weight, optimizer = layer.weight.numpy(), tercet.optim.SGD(layer.parameters(), 1.0)
    layer.weight.grad[...] = 1
    layer(x)
    x *= 0
    optimizer.step()
    assert_close(layer.backward(X).numpy(), X.numpy() @ weight, rtol=1e-14)
    assert_close(layer.weight.grad.numpy(), X.numpy().T @ X.numpy(), rtol=1e-14)
    layer.backward(layer(X))
    optimizer.step()
    with pytest.raises(TypeError, match="have changed since; run it again"):
        layer.backward(X)


def test_a_pass_in_evaluation_goes_backward_as_it_ran():
    model = nn.Sequential(linear(), nn.LeakyReLU(0.5), nn.Dropout(), nn.BatchNorm(3, **HERE)).eval()
    expected, to_x = tercet.grad(lambda model, x: (model(x) * X).sum(), (0, 1))(model, X)
    model(X)
    twin = copy.deepcopy(model)
    model.train()[1].negative_slope = 0.1
    model[3].running_var[...] = 9
    for each in (model, twin):
        assert_same_bits(each.backward(X).numpy(), to_x.numpy())
        assert tercet.checksum({name: p.grad for name, p in each.parameters().items()}) == tercet.checksum(expected)
    assert model[3].num_batches_tracked.item() == 0


def test_a_backward_of_ones_own_has_no_second_derivative_and_sees_only_its_arguments():
    layer = Scale()
    with pytest.raises(TypeError, match="Scale, which has a backward of its own, has no second derivative"):
        tercet.hessian(lambda x: layer(x).sum())(X)

    def smuggled(x):
        layer.weight = x
        return layer(X).sum()

    with pytest.raises(TypeError, match="pass it as an argument"):
        tercet.grad(smuggled)(X[0])


def test_a_gradient_penalty_through_the_built_in_layers_agrees_with_pytorch():
    torch = need("torch")
    arguments = [("Conv2d", 2, 3, 3, 2, 1), ("BatchNorm2d", 3), ("LeakyReLU",), ("MaxPool2d", 2, 1), ("Sigmoid",)]
    arguments += [("AvgPool2d", 2, 1, 1), ("Flatten",), ("Linear", 48, 4), ("Tanh",), ("LogSoftmax", 1), ("Softmax", 0)]
    ours = nn.Sequential(*(getattr(nn, name.replace("Norm2d", "Norm"))(*rest) for name, *rest in arguments)).to(
        "numpy", "float64"
    )
    theirs = torch.nn.Sequential(*(getattr(torch.nn, name)(*rest) for name, *rest in arguments)).double()
    ours.load_state_dict(theirs.state_dict())
    x, labels = np.random.default_rng(0).normal(size=(3, 2, 7, 7)), np.array([0, 3, 1])

    def penalty(model, x):
        return (tercet.grad(lambda x: nn.CrossEntropyLoss()(model(x), labels))(x) ** 2).sum()

    loss = torch.nn.functional.cross_entropy(
        theirs(tensor := torch.tensor(x, requires_grad=True)), torch.tensor(labels)
    )
    (torch.autograd.grad(loss, tensor, create_graph=True)[0] ** 2).sum().backward()
    for name, found in tercet.grad(penalty)(ours, x).items():
        assert_close(found.numpy(), theirs.get_parameter(name).grad.numpy(), rtol=1e-8, atol=1e-15)


class Quartic(nn.Loss):
    weight = None

    def forward(self, prediction, target):
        return np.mean((prediction - target) ** 4) + (0 if self.weight is None else np.sum(self.weight**2))


def test_a_loss_needs_only_forward_and_never_drops_a_penalty():
    nn.check_gradients(loss := Quartic(), X, X * 0.5)
    model = linear()
    loss.weight = model.weight
    loss(model(X), X)
    with pytest.raises(TypeError, match="the loss read a Parameter"):
        loss.backward()
    tercet.TrainingSession(model, loss, tercet.optim.SGD(model.parameters(), 0)).run([(X, model(X))])
    assert model.weight.grad.tolist() == (2 * model.weight).tolist()


def test_freezing_replacing_a_head_and_loading_some_weights(tmp_path):
    def made(classes):
        return nn.Sequential(
            body=nn.Sequential(linear(), nn.BatchNorm(3, **HERE), Scale()), head=nn.Linear(3, classes, **HERE)
        )

    model, source = made(2), made(7)
    with pytest.raises(ValueError, match=r"mismatched: 'head\.weight'"):
        model.load_state_dict(source.state_dict(), strict=False)
    kept = {name: x for name, x in source.state_dict().items() if name.startswith("body")} | {"extra": X}
    assert model.load_state_dict(kept, strict=False) == (["head.weight", "head.bias"], ["extra"])
    model.head = nn.Linear(3, 4, **HERE)
    model.body.requires_grad_(False)
    head, optimizer = model.head.weight.numpy(), tercet.optim.AdamW(model.parameters())
    model.backward(model(X))
    optimizer.step()
    tercet.TrainingSession(model, nn.CrossEntropyLoss(), optimizer).run([(X, np.arange(5) % 4)] * 3)
    assert not np.any(model.head.weight.numpy() == head)
    for name, array in model.body.state_dict().items():
        assert_same_bits(array.numpy(), source.body.state_dict()[name].numpy())


def test_an_archive_keeps_what_is_frozen(tmp_path):
    model = nn.Sequential(linear().requires_grad_(False), linear())
    tercet.TrainingSession(model, nn.MSELoss(), tercet.optim.SGD(model.parameters())).save(tmp_path / "run")
    for twin in (tercet.TrainingSession.open(tmp_path / "run").model, copy.deepcopy(model), model.to(dtype="float32")):
        assert [p.requires_grad for p in twin.parameters().values()] == [False, False, True, True]


def test_initialize_seeds_ones_own_parameters_after_the_inner_layers():
    class Own(nn.Layer):
        def __init__(self):
            self.weight, self.inner = Parameter.zeros(3, **HERE), linear()

        def draw_parameters(self, seed):
            self.weight[...] = np.random.default_rng(seed).normal(size=3)
            self.inner.bias[...] = 0

    a, b, c = (nn.Sequential(Own(), Own()).initialize(seed) for seed in (1, 1, 2))
    assert a[1].weight.tolist() == b[1].weight.tolist() not in (a[0].weight.tolist(), c[1].weight.tolist())
    assert not a[0].inner.bias.any()


@pytest.mark.parametrize(("dtype", "values"), [("bfloat16", [99, 101]), ("float16", [-300, 300])])
def test_16_bit_batch_norm_keeps_its_statistics_in_float32_and_loads_narrow_ones(dtype, values, tmp_path):
    layer, x = nn.BatchNorm(1, device="cpu").to(dtype=dtype), Matrix(values * 8, dtype, "cpu")[:, None]
    for _ in range(200):
        layer(x)
    assert_close(layer.eval()(x[:2]).astype("float32").numpy()[:, 0], [-0.968, 0.968], atol=3e-3)
    old = {name: array.astype(dtype) for name, array in layer.state_dict().items() if array.ndim}
    tercet.save(tmp_path / "old", old | {"running_var": Matrix([3], dtype)})
    tercet.load(tmp_path / "old", layer)
    assert layer.running_var.dtype == "float32" and layer.running_var.tolist() == [3]
    layer.load_state_dict(old)
    layer.load_state_dict(old | {"num_batches_tracked": np.array([7])})
    assert layer.num_batches_tracked.item() == 7


class Cached(Scale):
    def __init__(self):
        super().__init__()
        self.cache, self.stack = {"inner": [SimpleNamespace()]}, []

    def forward(self, x):
        self.cache["inner"][0].x, self.weight.grad = x, Matrix.zeros(3, **HERE)
        self.stack.append(x)
        return x * self.weight

    def backward(self, gradient):
        self.weight.grad += (gradient * (self.cache["inner"][0].x + self.stack.pop()) / 2).sum(0)
        return gradient * self.weight


def test_a_backward_of_ones_own_may_keep_values_in_containers_and_add_to_the_gradient():
    models = Residual(Cached()), Residual(Scale())
    assert len({tercet.checksum(tercet.grad(lambda model: model(X).sum())(model)) for model in models}) == 1
    assert not models[0].inner.stack


def test_a_transposed_tie_holds_going_backward_and_after_a_move():
    model = nn.Sequential(linear(), linear())
    model[1].weight = model[0].weight.T
    model.backward(model(X) * 0 + 1)
    expected = tercet.grad(lambda model: model(X).sum())(model)["0.weight"]
    assert_close(model[0].weight.grad.numpy(), expected.numpy(), rtol=1e-14)
    model[1].extra = model[0].weight[1:, 2]
    model.to("cpu", "float32")[0].weight[...] = np.arange(9).reshape(3, 3)
    assert (model[1].weight[0].tolist(), model[1].extra.tolist()) == ([0, 3, 6], [5, 8])


def trained(act, make_loss=lambda model: nn.MSELoss()):
    model = nn.Sequential(linear(), act, linear()).initialize(0)
    optimizer = tercet.optim.SGD(model.parameters(), 0.1)
    tercet.TrainingSession(model, make_loss(model), optimizer, record=False).run([(X, X)] * 2)
    model.backward(model(X))
    optimizer.step()
    return tercet.checksum(model)


def test_a_subclass_of_a_built_in_may_look_at_values_but_not_compute_with_them_on_the_host():
    class Logging(nn.ReLU):
        def forward(self, x):
            self.seen = x.numpy(), np.asarray(y := super().forward(x)), float(y.max())
            return y

    class After(nn.ReLU):
        def forward(self, x):
            return super().forward(x) * float(x.max())

    class Overwriting(nn.ReLU):
        def forward(self, x):
            y = super().forward(x)
            y *= float(x.max())
            return y

    class Before(nn.ReLU):
        def forward(self, x):
            return super().forward(Matrix(x.numpy(), device="numpy"))

    class StraightThrough(nn.ReLU):
        def forward(self, x):
            return Matrix(super().forward(x).numpy(), device="numpy")

        def backward(self, g):
            return super().backward(g)

    assert trained(Logging()) == trained(StraightThrough()) == trained(nn.ReLU())
    for kind in (After, Overwriting, Before):
        with pytest.raises(TypeError, match="being differentiated"):
            trained(kind())


def test_a_loss_with_its_own_backward_may_report_a_penalty_in_a_session():
    class Reporting(nn.MSELoss):
        def __init__(self, model):
            self._weight = model[0].weight

        def forward(self, prediction, target):
            return super().forward(prediction, target) + (self._weight**2).sum()

        def backward(self):
            return super().backward()

    assert trained(nn.Tanh(), Reporting) == trained(nn.Tanh())
