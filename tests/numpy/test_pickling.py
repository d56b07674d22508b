import copy
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import tercet
from tercet import Matrix, Parameter, nn, optim
from tests.arrays import assert_same_bits
from tests.backends import need, on
from tests.numpy.comparing import far_device


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@tercet.kernel
def softsign(x, scale=2):
    return scale * x / (1 + abs(x))


total_square = tercet.kernel(lambda x: x * x, reduce="sum")


def halved(step):
    return 0.5**step


class Signum(optim.SGD):
    pass


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool"])
@on("cpu", "numpy", "pocl", "cuda")
def test_a_matrix_comes_back_on_its_device_with_its_bits(device, dtype):
    matrix = Matrix(np.arange(-12, 12).reshape(4, 6) * 1.1, dtype, device)
    for view in (matrix, matrix.T[::-2], matrix[1, 2], matrix[:0]):
        twin = through_pickle(view)
        assert type(twin) is Matrix and twin.device is device
        assert_same_bits(twin.numpy(), view.numpy())


def test_a_parameter_keeps_its_gradient():
    weight = Parameter([1.0, 2.0], device="numpy")
    assert through_pickle(weight).grad is None
    weight.grad = gradient = Matrix([3.0, 4.0], device="numpy")
    twin, twins_gradient = through_pickle((weight, gradient))
    assert type(twin) is Parameter and twin.grad is twins_gradient and twin.grad.tolist() == [3, 4]


@on("cpu", "cuda")
def test_a_reproducible_device_stays_reproducible(device):
    exact = tercet.get_device(device, reproducible=True)
    assert through_pickle(Matrix([1], device=exact)).device is exact and through_pickle(device) is device


def test_a_device_without_a_name_is_refused_when_writing_and_a_missing_one_when_reading():
    with pytest.raises(TypeError, match="on device far, which another process could not open"):
        pickle.dumps(Matrix([1], device=far_device()))
    with pytest.raises(tercet.DeviceError, match="cannot unpickle what was on cpu:7"):
        pickle.loads(pickle.dumps(Matrix([1], device="cpu")).replace(b"cpu:0", b"cpu:7"))


def network(device, dtype="float32"):
    layers = [nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm(2), nn.LeakyReLU(), nn.MaxPool2d(2), nn.AvgPool2d(2)]
    layers += [nn.Flatten(), nn.Dropout(0.3), nn.Linear(8, 3), nn.Tanh(), nn.Softmax()]
    return nn.Sequential(*layers).to(device, dtype).initialize(1)


def train(model, loss, optimizer, steps, batch=5):
    weight = model[0].weight
    for step in steps:
        x = Matrix.normal((batch, 1, 8, 8), seed=step, dtype=weight.dtype, device=weight.device)
        loss(model(x), Matrix(np.arange(batch) % 3, device=weight.device))
        model.backward(loss.backward())
        optimizer.step()
    return {name: array.numpy() for name, array in model.state_dict().items()}


@pytest.mark.parametrize("clone", [through_pickle, copy.deepcopy])
@pytest.mark.parametrize(
    ("dtype", "make"),
    [
        ("float32", lambda params: optim.Adam(params, 0.1, max_grad_norm=0.1, schedule=optim.schedules.Warmup(4))),
        ("bfloat16", lambda params: optim.AdamW(params, 0.1, state_dtype="int8", rounding="stochastic", seed=3)),
        ("float32", lambda params: Signum(params, 0.1, momentum=0.9, schedule=halved, skip_nonfinite=True)),
    ],
)
def test_a_model_and_its_optimizer_go_on_as_the_originals_do(clone, dtype, make):
    model = network("numpy", dtype)
    originals = model, nn.CrossEntropyLoss(), make(model.parameters())
    train(*originals, range(3))
    twins = clone(originals)
    actual, expected = train(*twins, range(3, 6)), train(*originals, range(3, 6))
    assert type(twins[2]) is type(originals[2]) and twins[2].steps == originals[2].steps == 6
    for name in expected:
        assert_same_bits(actual[name], expected[name])


def test_groups_and_a_subclasss_attributes_come_back():
    optimizer = Signum([{"params": {"a": np.zeros(2)}, "lr": 0.5}, {"params": {"b": np.zeros(3)}}], lr=0.25)
    optimizer.note = "mine"
    twin, group = through_pickle((optimizer, optimizer.groups[1]))
    assert twin.note == "mine" and twin.groups[1] is group and [each["lr"] for each in twin.groups] == [0.5, 0.25]
    assert twin.add_group({"c": np.zeros(1)})["lr"] == 0.25
    assert copy.copy(optimizer).groups[0] is optimizer.groups[0]


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), nn.MSELoss()], ids=repr)
def test_a_pickle_holds_nothing_of_the_last_batch_and_a_copy_does(loss):
    model, sizes = network("numpy"), []
    for batch in (2, 200):
        scores = model(Matrix.normal((batch, 1, 8, 8), seed=0, device="numpy"))
        loss(scores, scores if isinstance(loss, nn.MSELoss) else np.zeros(batch, int))
        sizes.append(len(pickle.dumps((model, loss))))
    assert sizes[0] == sizes[1]
    with pytest.raises(RuntimeError, match="before its forward pass"):
        through_pickle(model).backward(scores)
    assert_same_bits(copy.deepcopy(model).backward(scores).numpy(), model.backward(scores).numpy())
    assert_same_bits(copy.copy(loss).backward().numpy(), loss.backward().numpy())


def test_a_subclass_of_a_layer_decides_how_it_is_copied():
    class Forgetful(nn.ReLU):
        def __getstate__(self):
            return {"was_copied": True}

    assert copy.deepcopy(Forgetful()).was_copied and copy.copy(Forgetful()).was_copied


def test_a_loss_scaler_has_heard_of_its_last_step():
    scaler, optimizer = optim.LossScaler(8.0), optim.SGD([Matrix([1.0], device="numpy")])
    result = scaler.step(optimizer, [Matrix([np.inf], device="numpy")])
    assert through_pickle(result).skipped and through_pickle(scaler).scale == scaler.scale == 4


def test_a_kernel_is_pickled_by_its_name_or_as_its_function():
    assert through_pickle(softsign) is softsign and through_pickle(total_square) is total_square
    assert through_pickle(tercet.kernel(halved, reduce="max"))(Matrix([1.0, 2.0], device="numpy")).item() == 0.5


SCRIPT = """
import sys, numpy as np, tercet
from tercet import Matrix, nn, optim

@tercet.kernel
def double(x, factor=2):
    return factor * x

@tercet.kernel(reduce="sum")
def total(x):
    return double(x)

def work(function, model, optimizer, x):
    model.backward(model(x))
    optimizer.step()
    return function(model.weight), total(x), optimizer

def main():
    model = nn.Linear(400, 3, device=sys.argv[2]).initialize(0)
    # Past a megabyte, joblib sends an array as a read-only file.
    x = Matrix.normal((1000, 400), seed=1, device=sys.argv[2])
    task = double, model, optim.Adam(model.parameters()), x
    if sys.argv[1] == "joblib":
        import joblib
        results = joblib.Parallel(2)(joblib.delayed(work)(*task) for _ in range(2))
    else:
        import multiprocessing
        with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
            results = pool.starmap(work, [task])
    weight, value, _ = work(*task)
    for their_weight, their_value, optimizer in results:
        assert their_weight.device is x.device and optimizer.steps == 1
        assert np.array_equal(their_weight.numpy(), weight.numpy()) and their_value.item() == value.item()
    print("equal")

if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize(
    ("device", "way"),
    [("cpu", "joblib"), ("cpu", "spawn"), ("cpu", "fork"), pytest.param("pocl", "spawn", marks=pytest.mark.slow)],
    indirect=["device"],
)
def test_other_processes_get_all_of_it_from_a_script(device, way, tmp_path):
    need("joblib")
    (script := tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    done = subprocess.run([sys.executable, script, way, str(device)], capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == "equal", done.stderr
