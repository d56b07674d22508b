"""Whole steps under `jit`: optimizers, layers and checkpoints."""

import threading

import numpy as np
import pytest

import tercet
from tercet import Matrix, jit, nn, optim
from tercet.transforms import trees
from tests.arrays import assert_same_bits, normal
from tests.backends import on


def plain(function):
    return function


def loss(params, x, y):
    return np.mean((np.tanh(x @ params["w"] + params["b"]) @ params["v"] - y) ** 2)


def weights(device):
    shapes = {"w": (5, 9), "b": (9,), "v": (9, 1)}
    arrays = {name: normal(n, shape) for n, (name, shape) in enumerate(shapes.items())}
    return arrays if device is None else {name: Matrix(array, device=device) for name, array in arrays.items()}


def batch(step):
    x = normal(step, (7 if step == 3 else 16, 5))
    x[0, 0] = np.nan if step == 5 else x[0, 0]
    return x, normal(step + 99, (len(x), 1))


def trained(wrap, device, passes_params=False):
    params = weights(device)
    optimizer = optim.AdamW(params, 0.1, max_grad_norm=1.0, skip_nonfinite=True, schedule=lambda step: 1 / (1 + step))

    @wrap
    def step(x, y, given=None):
        value, grads = tercet.value_and_grad(loss)(given or params, x, y)
        result = optimizer.step(grads)
        return value, result, given and given["b"] * 2

    log = []
    for number in range(9):
        optimizer.lr = 0.1 if number < 6 else 0.05
        log.append(step(*batch(number), params if passes_params else None))
    assert wrap is plain or len(step.report().traces) <= 3
    log = [
        (repr(value.item()), repr(result), after if after is None else after.tolist()) for value, result, after in log
    ]
    return log, tercet.checksum(params), optimizer.steps


@on("cpu", "numpy", "pocl", "cuda", slow=("pocl-gpu", "rusticl"))
def test_a_step_with_a_schedule_clipping_and_a_skip_has_the_plain_bits(device):
    found = trained(jit, device)
    assert found == trained(plain, device) and found[2] == 8


@pytest.mark.parametrize("device", ["numpy", None])
def test_the_parameters_may_be_numpys_and_may_be_arguments(device):
    assert trained(jit, device)[1:] == trained(plain, device)[1:]
    assert trained(jit, "numpy", True) == trained(plain, "numpy", True)


def test_a_read_after_the_step_is_an_error_that_leaves_the_weights_the_state_and_the_count():
    optimizer = optim.Adam(params := weights("numpy"))
    before = tercet.checksum(params)
    for read in (
        lambda value, result: value.item() > 1,
        lambda value, result: result.skipped,
        lambda *_: optimizer.steps,
        lambda *_: setattr(optimizer, "lr", 1.0),
        lambda *_: optimizer.state_dict(),
        lambda *_: optim.Adam([Matrix([1.0], device="numpy")]),
    ):

        def step(x, y, read=read):
            value, grads = tercet.value_and_grad(loss)(params, x, y)
            return read(value, optimizer.step(grads))

        with pytest.raises(RuntimeError, match=r"cannot replay .*test_jit_training.py, line \d+: lambda"):
            jit(step)(*batch(0))
    assert (tercet.checksum(params), optimizer.steps, optimizer.lr) == (before, 0, 1e-3)
    assert not any(np.any(x) for x in trees.leaves(optimizer.state_dict()["state"]))


def test_the_function_may_read_the_rate_and_the_count():
    optimizer = optim.SGD([w := Matrix([0.0], device="numpy")], 1.0)
    step = jit(lambda: (optimizer.step([w * 0 + optimizer.steps]), w * optimizer.lr)[1])
    assert [step().item() for _ in range(4)] == [0, -1, -3, -6]
    optimizer.lr = 2.0
    assert step().item() == -28


def test_a_loss_scaler_backs_off_and_grows():
    def run(wrap):
        optimizer, scaler = optim.SGD(params := weights("numpy"), 0.1), optim.LossScaler(4.0, growth_interval=3)

        @wrap
        def step(x, y):
            scale = scaler.scale
            return scaler.step(optimizer, tercet.grad(lambda params: loss(params, x, y) * scale)(params))

        return [(step(*batch(n)).skipped, scaler.scale) for n in range(12)], tercet.checksum(params)

    assert run(jit) == run(plain)


@on("cpu", "pocl")
def test_row_gradients_update_their_rows_and_a_bad_index_none(device):
    def run(wrap):
        table = nn.Embedding(50, 4, sparse=True, device=device).initialize(0)
        optimizer = optim.Adam(table.parameters(), 0.1)
        step = wrap(lambda ids: optimizer.step(tercet.grad(lambda table: (table(ids) ** 2).sum())(table)))
        for number in range(5):
            step(Matrix(np.arange(6) * number % 7, device=device))
        before = tercet.checksum(table)
        with pytest.raises(IndexError, match="got 50"):
            step(Matrix([0, 1, 2, 3, 4, 50], device=device))
        assert (tercet.checksum(table), optimizer.steps) == (before, 5)
        return before

    assert run(jit) == run(plain)


def network(device):
    layers = (
        nn.Linear(5, 9, device=device),
        nn.BatchNorm(9, device=device),
        nn.Dropout(0.5),
        nn.Linear(9, 1, device=device),
    )
    return nn.Sequential(*layers).initialize(3)


@on("numpy", "cpu", slow=("pocl",))
def test_dropout_goes_on_across_threads_modes_and_a_checkpoint(device, tmp_path):
    def run(wrap):
        model, results = network(device), []
        optimizer = optim.Adam(model.parameters(), 0.1)
        predict = wrap(lambda x: model(Matrix(x, device=device)))

        @wrap
        def step(x, y):
            value, grads = tercet.value_and_grad(lambda model, x, y: np.mean((model(x) - y) ** 2))(model, x, y)
            optimizer.step(grads)
            return value

        for number in range(5):
            (thread := threading.Thread(target=lambda n=number: results.append(step(*batch(n))))).start()
            thread.join()
            if number == 1:
                tercet.save(tmp_path / "step.safetensors", model.state_dict(), optimizer)
            if number == 3:
                tercet.load(tmp_path / "step.safetensors", model.state_dict(), optimizer)
            results.append(predict(batch(0)[0]))
            model.eval()
            results.append(predict(batch(0)[0]))
            model.train()
        return [x.tolist() for x in results], tercet.checksum(model.state_dict()), optimizer.steps

    assert run(jit) == run(plain)


def test_a_step_written_with_backward_replays_and_leaves_no_pass_to_go_back_through():
    def run(wrap):
        model, criterion = network("numpy"), nn.MSELoss()
        optimizer = optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            value = criterion(model(x), y)
            model.backward(criterion.backward())
            optimizer.step()
            return value

        for _ in range(8):
            step(*batch(0))
        return model, step

    (ours, step), (theirs, _) = run(jit), run(plain)
    assert len(step.report().traces) < 6
    for name, parameter in ours.parameters().items():
        assert_same_bits(parameter.numpy(), theirs.parameters()[name].numpy())
        assert_same_bits(parameter.grad.numpy(), theirs.parameters()[name].grad.numpy())
    output = ours(batch(0)[0])
    step(*batch(0))
    with pytest.raises(RuntimeError, match="before its forward pass"):
        ours.backward(output)


def test_freezing_a_part_takes_effect():
    model = network("numpy").eval()
    gradients = jit(tercet.grad(lambda model, x: model(x).sum()))
    for is_trained in (True, True, True, False, False, True, False):
        model[0].requires_grad_(is_trained)
        assert (gradients(model, batch(0)[0])["0.weight"] is not None) == is_trained
