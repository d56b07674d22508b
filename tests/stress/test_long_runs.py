"""Memory, threads and open files stay flat over many steps."""

import itertools

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.optim import schedules
from tests.backends import on
from tests.stress.loads import BACK_ENDS, IS_FULL, assert_flat, guarded_adam, matrices, needs_glibc, on_each_back_end
from tests.train import sessions

pytestmark = needs_glibc
STEPS = 100_000 if IS_FULL else 300


@on_each_back_end
def test_steps_with_fresh_gradients_clipping_and_skipping(device):
    # The cpu device uses its threads from about this size on.
    sizes = (40_000 if device.info.name == "cpu" else 300, 7)
    optimizer, pool = guarded_adam(matrices(device, sizes)), np.random.default_rng(0).standard_normal(50_000, "f4")
    optimizer.schedule = schedules.Exponential(0.99999)

    def work(count):
        before = optimizer.steps
        for step in range(count):
            gradients = [pool[step % 999 :][:size].copy() for size in sizes]
            gradients[1][0] = np.inf if step % 10 == 3 else step
            result = optimizer.step([Matrix(gradient, device=device) for gradient in gradients], grad_scale=1.0 + step)
        assert optimizer.steps - before == count * 9 // 10 and result.grad_norm > 0

    assert_flat(device, work, STEPS)


@on(*BACK_ENDS if IS_FULL else ("cpu", "cuda"))
@pytest.mark.parametrize("shapes", [1, 150])
def test_jitted_steps_with_a_loop(device, shapes):
    """With many shapes, more than are kept, each call is traced."""
    optimizer = tercet.optim.Adam([w := Matrix.ones(3, device=device)], max_grad_norm=1.0)
    sizes, data = itertools.cycle(range(2, 2 + shapes)), np.ones((200, 3), np.float32)

    @tercet.jit
    def step(xs):
        value, gradient = tercet.value_and_grad(lambda w: tercet.scan(lambda c, x: (c * w, c + x), w, xs)[1].sum())(w)
        return value, optimizer.step([gradient / 1000])

    def work(count):
        for _ in range(count):
            value, _ = step(data[: next(sizes)])
        assert value.shape == ()

    # The caches of plans and schedules, which are bounded, take in each shape once.
    work(2 * shapes)
    assert_flat(device, work, 100_000 if shapes == 1 and device.info.name == "cpu" else 300)


@on(*BACK_ENDS if IS_FULL else ("cpu", "cuda"))
def test_a_session(device):
    session, data = sessions.session(device), sessions.batches(4, 4, 4, 3)

    def work(count):
        before = session.step
        session.run(itertools.islice(itertools.cycle(data), count))
        assert session.step == session.optimizer.steps == before + count

    assert_flat(device, work, STEPS)


def test_many_background_runs_and_files(tmp_path):
    session, data = sessions.session("cpu"), sessions.batches(4, 4)

    def work(count):
        for _ in range(count):
            session.start(data)
            session.finish()
            session.save(tmp_path / "run.safetensors")
            session.load(tmp_path / "run.safetensors")

    assert_flat(tercet.get_device("cpu"), work, 3_000 if IS_FULL else 20)


@pytest.mark.parametrize("leak", [object, lambda: np.empty(1000)])
def test_a_leak_in_each_step_would_show(leak):
    kept = []
    with pytest.raises(AssertionError, match="Footprint"):
        assert_flat(tercet.get_device("cpu"), lambda count: kept.extend(leak() for _ in range(count)), 300)
