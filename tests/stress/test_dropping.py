"""What is made and dropped in a loop leaves nothing behind, and frees its memory without a collection."""

import gc
import weakref

import pytest

import tercet
from tercet.devices.protocol import Buffer
from tercet.optim import Optimizer
from tests.backends import on
from tests.stress.loads import BACK_ENDS, IS_FULL, assert_flat, guarded_adam, matrices, needs_glibc, no_collections
from tests.train import sessions


def optimizer(device):
    made, gradients = guarded_adam(matrices(device, (300, 7))), matrices(device, (300, 7), 1)
    for _ in range(3):
        made.step(gradients)
    made.add_group(matrices(device, (5,)))
    made.load_state_dict(made.state_dict())


def session(device):
    sessions.session(device).run(sessions.batches(4, 4, 4))


def failed_background_session(device):
    made = sessions.session(device)
    made.start(sessions.batches(4, 4), progress=sessions.fail)
    with pytest.raises(OSError):
        made.finish()


def session_that_fails_at_its_end(device):
    with pytest.raises(OSError):
        sessions.session(device).run(sessions.batches(4), progress=sessions.fail)


def subclass(device):
    class Plain(Optimizer):
        @staticmethod
        def update(p, g, state, c):
            return p - c.lr * g

    Plain(matrices(device, (30,))).step(matrices(device, (30,)))
    return Plain


def kernels(device):
    def square(x):
        return x * x

    for reduce in (None, "sum"):
        tercet.kernel(square, reduce=reduce)(*matrices(device, (30,)))
    return square


def cycle(device):
    knot = matrices(device, (3,))
    knot.append(knot)


MAKERS = optimizer, session, failed_background_session, session_that_fails_at_its_end, subclass, kernels
devices = on(*BACK_ENDS if IS_FULL else ("cpu",))


def buffers_in_cycles(make, device):
    with no_collections():
        make(device)
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            gc.collect()
            return sum(type(item) is Buffer for item in gc.garbage)
        finally:
            gc.set_debug(0)
            gc.garbage.clear()


@devices
@pytest.mark.parametrize("make", MAKERS)
def test_no_cycle_holds_device_memory(device, make):
    assert buffers_in_cycles(make, device) == 0


def test_a_cycle_would_show():
    assert buffers_in_cycles(cycle, "numpy") == 1


@devices
@pytest.mark.parametrize("define", [subclass, kernels])
def test_no_cache_keeps_a_definition(device, define):
    reference = weakref.ref(define(device))
    gc.collect()
    assert reference() is None


@needs_glibc
@devices
@pytest.mark.parametrize("make", MAKERS if IS_FULL else MAKERS[:2])
def test_a_loop_stays_flat(device, make):
    def work(count):
        for _ in range(count):
            make(device)

    assert_flat(device, work, 1000 if IS_FULL else 30)
