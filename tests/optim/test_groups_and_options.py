"""Groups, options, step counts, and the forms in which parameters and gradients arrive."""

import copy
import pickle

import numpy as np
import pytest

from tercet import Matrix, Parameter
from tercet.optim import Adam, AdamW
from tests.arrays import assert_close, assert_same_bits, gradients, normal, train
from tests.backends import on, open_backend
from tests.reference import ReferenceAdam


def ones(device="cpu"):
    return Matrix(np.ones(3, np.float32), device=device)


def test_each_parameter_has_its_own_step_count(device):
    a, b, g = ones(device), ones(device), ones(device)
    opt = Adam([a, b], lr=0.1)
    for grads in ([g, g], [g, None], [g, g]):
        opt.step(grads)
    assert_close(a.numpy(), 0.7, atol=3e-7)
    assert_close(b.numpy(), 0.8, atol=3e-7)


def test_a_missing_gradient_skips_decay_and_count(device):
    """Runs of equal patterns take the steady path, and changes of pattern leave it."""
    starts = [normal(n, 50) for n in range(4)]
    params = [Matrix(start, device=device) for start in starts]
    opt = AdamW(params, lr=0.05, weight_decay=0.3)
    references = [ReferenceAdam(start, lr=0.05, weight_decay=0.3, decoupled_weight_decay=True) for start in starts]
    for step, pattern in enumerate(["1111", "0110", "0110", "0000", "0000", "1001", "1111", "1111", "0110", "1111"]):
        grads = [g if flag == "1" else None for g, flag in zip(gradients(4, 50, seed=10 * step), pattern)]
        opt.step([None if g is None else Matrix(g, device=device) for g in grads])
        for reference, g in zip(references, grads):
            if g is not None:
                reference.step(g)
    assert_close([p.numpy() for p in params], [reference.p for reference in references], atol=2e-6)


def test_a_group_added_later_starts_at_step_one(device):
    grads = gradients(13)
    old, new = Matrix(normal(0), device=device), Matrix(normal(1), device=device)
    opt = Adam([old], lr=0.05, betas=(0.8, 0.9))
    for g in grads[:10]:
        opt.step([Matrix(g, device=device)])
    opt.add_group([new], lr=0.01)
    for g in grads[10:]:
        opt.step([Matrix(g, device=device)] * 2)
    assert_same_bits(old.numpy(), train(device, normal(0), grads, lr=0.05, betas=(0.8, 0.9)))
    assert_same_bits(new.numpy(), train(device, normal(1), grads[10:], lr=0.01, betas=(0.8, 0.9)))


def test_groups_keep_their_options_apart(device):
    own = [{}, {"lr": 0.2}, {"weight_decay": 0.0, "maximize": True}, {"amsgrad": True, "betas": (0.3, 0.5)}]
    params, grads = [Matrix(normal(0), device=device) for _ in own], gradients(4)
    opt = AdamW([{"params": [p], **options} for p, options in zip(params, own)], lr=0.05, weight_decay=0.1)
    for g in grads:
        opt.step([Matrix(g, device=device)] * len(own))
    for p, options in zip(params, own):
        alone = train(device, normal(0), grads, AdamW, **{"lr": 0.05, "weight_decay": 0.1, **options})
        assert_same_bits(p.numpy(), alone)


def test_one_optimizer_over_several_devices_and_dtypes(device):
    cpu, numpy = open_backend("cpu"), open_backend("numpy")
    places = [(device, "float32"), (cpu, "float64"), (device, "bfloat16"), (numpy, "float32"), (device, "float16")]
    params = [Matrix(normal(n, dtype=dtype), device=place) for n, (place, dtype) in enumerate(places)]
    grads = [gradients(3, dtype=dtype, seed=10 * n) for n, (_, dtype) in enumerate(places)]
    opt = AdamW(params, lr=0.05)
    for step in range(3):
        opt.step([Matrix(own[step], device=p.device) for own, p in zip(grads, params)])
    for n, (place, dtype) in enumerate(places):
        assert params[n].device is place
        assert_same_bits(params[n].numpy(), train(place, normal(n, dtype=dtype), grads[n], AdamW, lr=0.05))


def test_step_uses_each_parameters_grad(device):
    moving, still = Parameter(normal(0), device=device), Parameter(normal(1), device=device)
    opt, grads = AdamW({"moving": moving, "still": still}), gradients(3)
    for g in grads:
        moving.grad = Matrix(g, device=device)
        opt.step()
    assert_same_bits(moving.numpy(), train(device, normal(0), grads, AdamW))
    assert_same_bits(still.numpy(), normal(1))


def test_an_attribute_sets_every_group_and_an_item_one():
    a, b, c, g = (ones() for _ in range(4))
    opt = Adam([a], lr=0.5)
    group = opt.add_group([b], lr=0.25)
    opt.lr = 0.1
    opt.add_group([c])
    assert [each["lr"] for each in opt.groups] == [0.1] * 3
    opt.step([g] * 3)
    group["lr"] = 0.3
    opt.step([g] * 3)
    assert_close([p.numpy()[0] for p in (a, b, c)], [0.8, 0.6, 0.8], atol=3e-7)


@on("cpu", "numpy")
def test_amsgrad_can_be_switched_during_a_run(device):
    p, reference = Matrix(normal(0), device=device), ReferenceAdam(normal(0), lr=0.05, betas=(0.9, 0.5))
    opt = Adam([p], lr=0.05, betas=(0.9, 0.5))
    for step, g in enumerate(gradients(12)):
        opt.amsgrad = reference.amsgrad = step // 3 % 2 == 1
        opt.step([Matrix(g, device=device)])
        reference.step(g)
    assert_close(p.numpy(), reference.p, atol=3e-6)


def test_a_dict_of_gradients_is_matched_by_name():
    params = {"a": np.zeros(2, np.float32), "b": np.zeros(2, np.float32), "c": np.zeros(2, np.float32)}
    opt = Adam(params, lr=0.1)
    for _ in range(2):
        opt.step({"c": None, "b": np.ones(2, np.float32), "a": -np.ones(2, np.float32)})
    assert_close([p[0] for p in params.values()], [0.2, -0.2, 0], atol=1e-7)


@pytest.mark.parametrize("form", [tuple, iter])
def test_parameters_and_gradients_may_be_any_iterable(form):
    params = [np.zeros(2, np.float32), np.zeros(2, np.float32)]
    Adam(form(params), lr=0.1).step(form([np.ones(2, np.float32), -np.ones(2, np.float32)]))
    assert_close([p[0] for p in params], [-0.1, 0.1], atol=1e-7)


def test_a_scalar_parameter_takes_numpy_and_python_numbers():
    p = np.zeros((), np.float32)
    opt = Adam([p], lr=0.1)
    for g in (np.float32(1), np.float32(1), 1.0, 1.0, np.ones((), np.float32)):
        opt.step([g])
    assert_close(p, -0.5, atol=2e-7)


@pytest.mark.parametrize("lr", [1, np.float32(1), np.int64(1), np.array(1.0)])
def test_numbers_of_any_type_are_options(lr):
    assert_close(train("cpu", np.zeros(1, np.float32), [np.ones(1, np.float32)], lr=lr), -1, atol=2e-7)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("kind", [np.array, lambda array: Matrix(array, device="numpy")], ids=["ndarray", "Matrix"])
def test_a_copy_is_independent(clone, kind, monkeypatch):
    """Copies of buffers that kept their addresses would step the original."""
    monkeypatch.setenv("TERCET_DEVICE", "numpy")
    p, grads = kind(normal(0)), gradients(2)
    opt = Adam([p], lr=0.05)
    twin, twin_opt = clone((p, opt))
    twin_opt.step([grads[0]])
    assert_same_bits(np.asarray(twin), train("numpy", normal(0), grads[:1], lr=0.05))
    opt.step([grads[1]])
    assert_same_bits(np.asarray(p), train("numpy", normal(0), grads[1:], lr=0.05))
