"""A real signal whose handler raises, at any moment, leaves a step or a load whole or not taken."""

import sys

import pytest

from tests.backends import open_backend
from tests.processes import run_python
from tests.stress.loads import IS_FULL

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX timers")

SCRIPT = """
import itertools, random, signal, sys
import numpy as np, tercet

def build():
    params = [tercet.Matrix(np.ones(300, dtype), device=device) for device, dtype in places]
    return params, tercet.optim.Adam(params, **options)

def gradients(steps, is_finite=True):
    values = np.sin(np.arange(300) + steps) + (0 if is_finite else np.inf)
    found = [tercet.Matrix(values.astype(dtype), device=device) for device, dtype in places]
    return [tercet.RowGradient((np.arange(300) + steps) ** 2 % 300, x) for x in found[:tables]] + found[tables:]

def bits(params, optimizer):
    state = optimizer.state_dict()["state"].values()
    return [np.asarray(x).tobytes() for x in (*(p.numpy() for p in params), *(x for s in state for x in s.values()))]

def press(*_):
    presses.append(1)
    signal.raise_signal(signal.SIGINT if trial % 2 else signal.SIGTERM)

def interrupt(work, within):
    presses.clear()
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, within))
        while not presses:
            work()
    except (KeyboardInterrupt, SystemExit):
        return 1
    return 0

def step():
    optimizer.step(gradients(optimizer.steps, not options or next(attempts) % 3))

# Python drops an exception that arrives in a finalizer.
sys.unraisablehook = lambda _: None
handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: lambda *_: sys.exit(143), signal.SIGALRM: press}
for number, handler in handlers.items():
    signal.signal(number, handler)
random.seed(0)
(params, optimizer), (twins, twin), presses, attempts, caught = build(), build(), [], itertools.count(1), 0
step()
for trial in range(trials):
    caught += interrupt(step, 0.002)
    # A state dict drops the plan, so that first steps are interrupted too.
    if trial % 4 == 0:
        while twin.steps < optimizer.steps:
            twin.step(gradients(twin.steps))
        assert bits(params, optimizer) == bits(twins, twin), trial

early = optimizer.state_dict()
step(), step()
late = optimizer.state_dict()
whole = [(optimizer.load_state_dict(state), bits([], optimizer))[1] for state in (early, late)]
states = itertools.cycle((early, late))
for trial in range(trials // 4):
    interrupt(lambda: optimizer.load_state_dict(next(states)), 0.002)
    assert bits([], optimizer) in whole, trial
assert caught > trials // 2 and all(signal.getsignal(number) is handler for number, handler in handlers.items())
"""
GUARDED = {"max_grad_norm": 1.0, "skip_nonfinite": True}
CASES = {
    "one launch": ([("cpu", "float32")] * 2, {}),
    "one guarded launch": ([("cpu", "float32")] * 2, GUARDED),
    "two launches": ([("cpu", "float32"), ("cpu", "float64")], {}),
    "three devices": ([("cpu", "float32"), ("numpy", "float32"), ("pocl", "float32")], GUARDED),
}


@pytest.mark.parametrize(("case", "tables"), [*((case, 0) for case in CASES), ("one launch", 1), ("three devices", 2)])
def test_ctrl_c_and_sigterm(case, tables):
    """The first few parameters are `tables`, which get row gradients."""
    places, options = CASES[case]
    places = [(str(open_backend(name)), dtype) for name, dtype in places]
    run_python(f"places, options, tables, trials = {places, options, tables, 2000 if IS_FULL else 120}", SCRIPT)
