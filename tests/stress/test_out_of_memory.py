"""Running out of memory raises MemoryError and changes nothing, and work goes on once there is room."""

import itertools
import sys
from unittest import mock

import pytest

from tests.backends import emulated_gpu, need, on
from tests.emulation import driver
from tests.processes import run_python
from tests.project.checkout import ROOT
from tests.stress.loads import guarded_adam, matrices, on_each_back_end

SIZES = 300, 7


def life(device, attempt):
    """Each call goes through `attempt(call, look)`, where `look` gives all that a refused call must leave alone."""
    params, gradients = matrices(device, SIZES), matrices(device, SIZES, 1)
    optimizer = attempt(lambda: guarded_adam(params[:1]), list)

    def look():
        return [p.numpy().tobytes() for p in params], len(optimizer.groups), bits(optimizer)

    attempt(lambda: optimizer.step(gradients[:1]), look)
    attempt(lambda: optimizer.add_group(params[1:]), look)
    attempt(lambda: optimizer.step(gradients), look)
    state, other = optimizer.state_dict(), guarded_adam([{"params": params[:1]}, {"params": params[1:]}])
    attempt(lambda: other.load_state_dict(state), lambda: bits(other))
    return look(), bits(other)


def bits(optimizer):
    states = optimizer.state_dict()["state"].values()
    return optimizer.steps, [x if name == "step" else x.tobytes() for state in states for name, x in state.items()]


@on_each_back_end
def test_a_failure_of_each_allocation_in_turn(device):
    failures = []

    def until_it_fits(call, look):
        before = look()
        for allowed in itertools.count():
            left = itertools.count(allowed, -1)

            def limited(method, left=left):
                return lambda *arguments: method(*arguments) if next(left) > 0 else fail()

            try:
                with mock.patch.multiple(device, allocate=limited(device.allocate), bind=limited(device.bind)):
                    return call()
            except MemoryError:
                failures.append(allowed)
            assert look() == before

    def fail():
        raise MemoryError

    assert life(device, until_it_fits) == life(device, lambda call, _: call())
    assert len(failures) > 10


def test_a_full_gpu():
    """In a new process, where nothing that earlier tests have left can be freed meanwhile and make room."""
    emulated_gpu()
    script = f"""
    import sys
    sys.path.insert(0, {str(ROOT)!r})
    from tests.backends import choose_cuda
    choose_cuda()
    from tests.stress.test_out_of_memory import live_on_a_full_gpu
    print(live_on_a_full_gpu())
    """
    assert int(run_python(script)) >= 4


def live_on_a_full_gpu():
    device, failures = emulated_gpu(), []

    def first_when_full(call, look):
        before = look()
        device.release_memory()
        try:
            with mock.patch.object(driver.gpu(), "free_bytes", 0):
                return call()
        except MemoryError as error:
            failures.append(str(error))
        assert look() == before
        return call()

    assert life(device, first_when_full) == life(device, lambda call, _: call())
    assert all("on device cuda:0" in failure for failure in failures)
    return len(failures)


@on("pocl")
def test_a_driver_with_no_room_for_a_table(device):
    cl, (params, gradients) = need("pyopencl"), (matrices(device, SIZES, seed) for seed in (0, 1))
    optimizer, real = guarded_adam(params), cl.Buffer
    with pytest.raises(cl.Error) as refusal:
        real(device.queue.context, cl.mem_flags.READ_ONLY, 2 * device.info.max_buffer)
    with mock.patch.object(cl, "Buffer", side_effect=refusal.value), pytest.raises(MemoryError, match=str(device)):
        optimizer.step(gradients)
    assert not optimizer.step(gradients).skipped and optimizer.steps == 1


LIMITED = """
import resource, numpy as np, tercet
from tercet import nn

def with_room(nbytes, call):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + nbytes, before[1]))
    try:
        call()
        return "fits"
    except MemoryError:
        return "refused"
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)

def run(room):
    model = nn.Sequential(nn.Linear(6, 4096), nn.ReLU(), nn.Dropout(0.25), nn.Linear(4096, 3)).initialize(1)
    optimizer = tercet.optim.Adam(model.parameters())
    session = tercet.TrainingSession(model, nn.CrossEntropyLoss(), optimizer)
    small, large = ([(np.ones((rows, 6), np.float32), np.arange(rows) % 3)] for rows in (4, 1 << 15))
    session.run(small * 3)
    if room:
        spare = np.zeros(1 << 26, np.float32)
        print(with_room(room, lambda: session.run(large)), with_room(room, lambda: optimizer.add_group([spare])))
    session.run(small * 3)
    return session.step, optimizer.steps, [p.numpy().tobytes() for p in model.parameters().values()]

assert run(0) == run(64 << 20) == run(300 << 20)

# With no room for a worker's stack, the caller does the work.
p, g = np.zeros(1 << 22, np.float32), np.ones(1 << 22, np.float32)
optimizer = tercet.optim.Adam([p], lr=0.1)
optimizer.step([g])
tercet.get_device("cpu").set_threads(200)
print(with_room(1 << 20, lambda: optimizer.step([g])))
assert np.all(np.abs(p + 0.2) < 1e-6)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_AS")
def test_a_limit_on_the_address_space():
    assert run_python(LIMITED, TERCET_DEVICE="cpu").split() == ["refused"] * 4 + ["fits"]
