"""A jitted call has the bits and the effects of the plain one."""

import copy
import gc
import itertools
import pickle
import threading
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tercet
import tercet.numpy as tnp
from tercet import Matrix, jit
from tercet.devices.backends.evaluator import NumpyDevice
from tercet.transforms.programs import grouping, recompute, schedule
from tests.arrays import assert_same_bits, assert_same_bits_or_both_nan, normal
from tests.backends import need, on, open_backend
from tests.transforms import random_programs

HERE = {"device": "numpy"}


def traces(function):
    return len(function.report().traces)


def check_random_program(seed, device):
    function, *rest = random_programs.case(seed, device)
    found = random_programs.outcome(compiled := jit(function), *rest)
    assert traces(compiled) == 2
    for ours, expected in zip(found, random_programs.outcome(*random_programs.case(seed, device)), strict=True):
        assert_same_bits_or_both_nan(ours, expected)


@given(st.integers(0, 2**32))
def test_random_programs_have_the_bits_of_the_plain_call(seed):
    check_random_program(seed, open_backend("numpy"))


@on("cpu", slow=("pocl", "pocl-gpu", "rusticl", "cuda"))
def test_random_programs_have_the_bits_of_the_plain_call_when_compiled(device):
    examples = settings(max_examples=8 if device.info.name == "cpu" else 2)
    examples(given(st.integers(0, 2**32))(lambda seed: check_random_program(seed, device)))()


@given(st.integers(0, 2**32), st.integers(0, 3))
@settings(max_examples=40)
def test_random_programs_have_those_bits_where_values_are_computed_again(seed, near):
    with pytest.MonkeyPatch.context() as patch:
        for module in (grouping, recompute):
            patch.setattr(module, "LARGE", 1)
            patch.setattr(module, "NEAR", near)
        patch.setattr(schedule, "_schedules", {})
        check_random_program(seed, open_backend("numpy"))


def test_cheap_values_are_not_kept_for_the_backward_pass(monkeypatch):
    def loss(x):
        for _ in range(6):
            x = 0.5 * x * (1 + np.tanh(0.8 * (x + 0.04 * x * x * x)))
            x = x + x[::-1]
        return x.sum()

    x, sizes = Matrix(normal(0, 1 << 15), **HERE), []
    for least in (grouping.LARGE, 1 << 40):
        monkeypatch.setattr(recompute, "LARGE", least)
        monkeypatch.setattr(schedule, "_schedules", {})
        assert_same_bits((function := jit(tercet.grad(loss)))(x).numpy(), tercet.grad(loss)(x).numpy())
        sizes.append(function.report().nbytes)
    assert sizes[0] < 0.7 * sizes[1]


def test_each_old_boundary_is_rounded(device):
    x, y = Matrix([1.0], "float32", device), Matrix([0.001], "float32", device)
    a, b = Matrix([256], "bfloat16", device), Matrix([1], "bfloat16", device)
    function = jit(lambda: ((x + y) - x, (a + b) + b))
    assert [result.item() for result in function()] == [np.float32(0.0010000467), 256]
    assert len(function.report().steps) <= 2


@on("cpu", "pocl", "cuda")
@pytest.mark.parametrize("size", [5, 300_001])
def test_results_and_arguments_keep_their_own_memory(device, size):
    """Small arrays are copied to fixed places, and large ones are used where they lie."""

    def advance(x, y):
        x += 1
        return x * 2 + y

    def run(function):
        x, y = (Matrix(normal(seed, size), device=device) for seed in range(2))
        kept = [function(x, y) for _ in range(4)]
        kept += [function(kept[-1], y), function(x, x), function(x[1:], x[:-1]), function(x[:-1], x[1:]), x, y]
        return [array.numpy() for array in kept]

    for ours, expected in zip(run(jit(advance)), run(advance)):
        assert_same_bits(ours, expected)


def test_an_argument_that_is_also_closed_over_is_written_in_order():
    def run(wrap):
        total, other = Matrix([1.0, 2.0, 3.0], **HERE), Matrix([5.0, 6.0, 7.0], **HERE)

        @wrap
        def step(x):
            before = x * 2
            total[...] += x[::-1]
            return before + x

        return [step(x).tolist() for x in (other, other, other, total, total, other, total[::-1])], total.tolist()

    assert run(jit) == run(lambda function: function)


def test_new_shapes_are_traced_once_and_offsets_not_at_all():
    data, function = Matrix(normal(0, (200, 64)), **HERE), jit(lambda x: (x * x).mean(0))
    for x in (data[:64], data[64:81], data[100:164], data[:64].T, data[7:71].T):
        assert_same_bits(function(x).numpy(), (x * x).mean(0).numpy())
    assert function.report().traces == (
        "it is the first call",
        "args[0] is float32 (17, 64) on numpy, and was float32 (64, 64) on numpy",
        "args[0] is float32 (64, 64) on numpy with strides (1, 64), and was float32 (17, 64) on numpy",
    )


def test_many_numbers_compile_nothing_again_and_earn_one_warning(monkeypatch):
    device, compiled = NumpyDevice(), []
    monkeypatch.setattr(device, "compile", lambda kernel: compiled.append(kernel) or kernel)
    x, function = Matrix([1.0, 2.0], "float32", device), jit(lambda x, rate: x * rate + 0.25)
    with pytest.warns(RuntimeWarning, match=r"traced 32 times, last because args\[1\] is") as caught:
        for rate in np.linspace(1, 2, 200).tolist():
            assert_same_bits(function(x, rate).numpy(), np.float32([1, 2]) * rate + 0.25)
    assert len(caught) == len(compiled) == 1


def test_numpys_scalars_are_inputs_and_equal_python_values_of_other_kinds_are_not_confused():
    x, function = Matrix([1, 2], "int32", **HERE), jit(lambda x, y: x * y)
    assert [function(x, np.float32(n)).tolist() for n in range(4)] == [[n, 2 * n] for n in range(4)]
    assert traces(function) == 2
    for number in (1, 1.0, True, 0.0, -0.0, 1, 0.0, -0.0):
        assert_same_bits(function(x, number).numpy(), (x * number).numpy())


RATE = 2.0


def scaled(x):
    return x * RATE


def test_what_the_function_names_is_followed_between_calls(monkeypatch):
    class Scale:
        power = 1

        def __init__(self, factor):
            self.factor, self.log = factor, []

        @jit
        def apply(self, x):
            return scaled(x) * self.factor**self.power + options["offsets"][0] + shift

    x, shift, options = Matrix([1.0], **HERE), Matrix([10.0], **HERE), {"offsets": [100]}
    one, other = Scale(1), Scale(3)

    def values():
        return {one.apply(x).item() for _ in range(3)}, {other.apply(x).item() for _ in range(3)}

    assert values() == ({112}, {116})
    shift[0], count = 20, traces(Scale.apply)
    one.log.append("not read")
    assert values() == ({122}, {126}) and traces(Scale.apply) == count
    shift = Matrix([30.0], **HERE)
    assert values() == ({132}, {136})
    options["offsets"][0], other.factor = 200, 4
    assert values() == ({232}, {238})
    monkeypatch.setitem(globals(), "RATE", 3.0)
    Scale.power = 2
    assert values() == ({233}, {278})
    one.factor, one.power = 2, 3
    assert values() == ({254}, {278})


def test_an_array_that_is_rebound_before_every_call_becomes_an_input():
    function = jit(lambda: batch * 2)
    for step in range(12):
        batch = Matrix([float(step)], **HERE)
        assert function().item() == 2 * step
    assert traces(function) == 4


@on("numpy", "pocl")
def test_numpy_arrays_are_read_at_each_call_also_by_numpy_itself(device):
    weights, x = np.ones(3, np.float32), Matrix([1, 2, 3], "float32", device)

    @jit
    def function(y):
        own = np.zeros(3, np.float32)
        first = x + own
        own += 1
        return first * weights + own + y + np.sqrt(weights).sum()

    for value in (1, 1, 1, 4, 4, 4, 9):
        weights[:] = value
        result = function(np.full(3, value, np.float32))
        assert result.device is device and result.tolist() == [
            n * value + 1 + value + 3 * value**0.5 for n in (1, 2, 3)
        ]


@on("pocl")
def test_a_write_to_a_numpy_argument_is_refused_where_it_would_be_lost(device):
    x = Matrix([1.0], "float32", device)
    with pytest.raises(ValueError, match="read-only"):
        jit(lambda y: y.__iadd__(x))(np.ones(1, np.float32))


def test_assignments_to_attributes_names_and_the_arguments_containers_are_replayed():
    class State:
        total = None

    def run(wrap):
        state, last, params = State(), Matrix([0.0], **HERE), {"w": Matrix([1.0], **HERE), "rest": [np.ones(1)]}

        @wrap
        def step(params, x):
            nonlocal last
            state.total = x * last if state.total is None else state.total + x * last
            last, params["w"], state.shape = x, params["w"] * 2 + params["rest"][0], x.shape

        kept = [(step(params, Matrix([float(n)], **HERE)), state.total, params["w"])[1:] for n in range(12)]
        assert type(params["rest"][0]) is np.ndarray and (wrap is not jit or traces(step) < 6)
        return [[x.item() for x in pair] for pair in kept], last.item(), state.shape

    assert run(jit) == run(lambda function: function)


def hidden_counter():
    numbers = itertools.count()
    return lambda x: x + next(numbers)


def counter():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x + calls

    return function


def noise():
    random = np.random.default_rng(0)
    return lambda x: x + random.normal(size=x.shape)


def history():
    seen = []
    return lambda x: seen.append(x + 1) or sum(seen)


def running_total():
    total = np.zeros(1)
    return lambda x: x + np.add(total, 1, out=total)


@dataclass
class Record:
    value: Matrix


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (hidden_counter, "two traces of the same call differ"),
        (counter, "it changes calls"),
        (noise, "it draws random numbers from random"),
        (history, "it changes seen"),
        (running_total, "it changes total"),
        (lambda: lambda x: Record(x + 1), "it gives a Record"),
    ],
)
def test_a_function_that_cannot_be_replayed_runs_plainly_with_one_warning(make, reason):
    def run(function):
        results = [function(Matrix([float(n)], **HERE)) for n in range(9)]
        return [getattr(result, "value", result).item() for result in results]

    with pytest.warns(RuntimeWarning, match=f"runs plainly.*{reason}") as caught:
        assert run(jit(make())) == run(make())
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_hidden_counter_is_found_even_if_no_shape_comes_twice():
    function = jit(hidden_counter())
    function(Matrix([1.0], **HERE))
    with pytest.raises(RuntimeError, match="two traces of the same call differ"):
        function(Matrix([1.0, 2.0], **HERE))


def test_checking_every_call_finds_what_changes_only_later():
    numbers = itertools.count()
    function = jit(check=True)(lambda x: x + next(numbers) // 5)
    with pytest.warns(RuntimeWarning, match="two traces"):
        assert [function(Matrix(0, **HERE)).item() for _ in range(7)] == [0] * 5 + [1] * 2


@pytest.mark.parametrize(
    "read", [lambda x: x.item() > 1, bool, str, np.asarray, lambda x: x[x > 0], lambda x: np.median(x), Matrix.native]
)
def test_reading_a_value_is_an_error_that_names_the_line_and_changes_nothing(read):
    x, state, log = Matrix([2.0], **HERE), {"last": 1}, [0]

    def function():
        x[...] += 1
        state["last"] = state["new"] = x * 2
        log.append(1)
        return read(x)

    with pytest.raises(
        (RuntimeError, TypeError), match=r"jit\(function\) cannot replay .*test_jit.py, line \d+|median"
    ):
        jit(function)()
    assert (x.tolist(), state, log) == ([2.0], {"last": 1}, [0])


def test_numpy_cannot_be_written_to_and_then_read_as_it_was():
    total, x = np.zeros(2), Matrix([1.0, 2.0], **HERE)

    def made():
        own = np.zeros(2)
        own += x
        return own

    with pytest.raises(RuntimeError, match="array that the function made"):
        jit(made)()
    with pytest.raises(RuntimeError, match="NumPy still sees as it was"):
        jit(lambda: (np.add(total, x, out=total), total.sum())[1])()
    add = jit(lambda: (np.add(total, x, out=total), None)[1])
    assert [add() for _ in range(4)] == [None] * 4 and total.tolist() == [4, 8]


def test_another_thread_cannot_use_a_traced_array():
    errors = []

    def use(y):
        try:
            y + 1
        except RuntimeError as error:
            errors.append(str(error))

    def function(x):
        (thread := threading.Thread(target=use, args=[x * 2])).start()
        thread.join()

    jit(function)(Matrix([1.0], **HERE))
    assert "another thread" in errors[0]


@on("cpu")
def test_threads_share_one_function(device):
    function, wrong = jit(lambda x: (x * 2).sum() + x), []

    def work(number):
        x = Matrix.full(3000, number, device=device)
        wrong.extend(number for _ in range(200) if function(x)[0].item() != 6001 * number)

    for thread in (threads := [threading.Thread(target=work, args=[n]) for n in range(3)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


class Pair(NamedTuple):
    first: object
    second: object


def test_results_keep_their_structure_and_what_they_share():
    x = Matrix([1.0, 2.0], **HERE)

    @jit
    def function(x, *, name):
        y = x * 2
        return {name: Pair(y, y[1:]), "rest": [x, None, 3, np.ones(1), x[:1], Matrix.empty(0, **HERE) + 1]}

    for _ in range(3):
        result = function(x, name="pair")
        result["pair"].first[1] = 9
        assert result["pair"].second.item() == 9 and result["rest"][0] is x and result["rest"][1:3] == [None, 3]
        assert isinstance(result["rest"][3], Matrix) and np.shares_memory(result["rest"][4], x)
        result["rest"].clear()


def test_it_nests_with_itself_and_with_gradients():
    inner, x = jit(lambda x: tnp.sin(x) * x), Matrix([0.5, 2.0], **HERE)
    expected = tercet.grad(lambda x: (tnp.sin(x) * x).sum())(x).numpy()
    for function in (outer := tercet.grad(lambda x: inner(x).sum()), jit(outer)):
        for _ in range(3):
            inner(x)
            assert_same_bits(function(x).numpy(), expected)


def test_a_replay_tells_a_waiting_backward_pass_of_its_writes():
    w = Matrix([3.0], **HERE)
    double = jit(lambda: w.__imul__(2))
    for expected in (3, 6, 12, 24):
        _, pull = tercet.vjp(lambda x: x * w, Matrix([1.0], **HERE))
        double()
        assert pull(Matrix([1.0], **HERE))[0].item() == expected
    with pytest.raises(RuntimeError, match="forward pass that ran outside"):
        jit(pull)(w)


@on("cpu")
def test_arrays_pass_between_devices(device):
    other = open_backend("pocl")
    function = jit(lambda x: ((x + 1).to(other) * 2).to(device) + x)
    assert [function(Matrix([float(n)], "float32", device)).item() for n in range(4)] == [2, 5, 8, 11]


@on("cpu")
def test_a_call_that_differs_in_any_way_from_a_long_row_of_others_is_not_taken_for_one(device):
    def function(x, y, n):
        total[...] += x.sum()
        return x * n + y * (x is y) + total[0]

    a, b, total = (Matrix(normal(seed, 4), device=device) for seed in range(3))
    weight, host = tercet.Parameter(normal(4, 4), device=device), normal(5, 4)
    others = [
        (b, a, 2),
        (a, a, 2),
        (a, b, 3),
        (a, b, True),
        (a[::-1], b, 2),
        (a.astype("float64"), b, 2),
        (a[:1], b, 2),
    ]
    others += [
        (weight, b, 2),
        (weight[:], b, 2),
        (total, b, 2),
        (tercet.asmatrix(np.asarray(total)), b, 2),
        (a, host, 2),
    ]

    def run(function):
        total[...] = 1
        return [function(*x).tolist() for other in others for x in [(a, b, 2)] * 4 + [other] * 4]

    assert run(jit(function)) == run(function)


def test_slices_of_a_mapped_file_are_arguments_like_any_other(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(12.0))
    data, function = np.load(tmp_path / "data.npy", "r"), jit(tercet.grad(lambda x: (x * x).sum()))
    assert [function(data[at : at + 2])[1].item() for at in range(0, 12, 2)] == [2, 6, 10, 14, 18, 22]
    assert traces(function) == 2


def test_it_takes_tensors_and_tells_pytorch_of_a_write():
    tensor = need("torch").ones(2)
    function = jit(lambda x: x.__iadd__(1).sum())
    assert [function(tensor).item() for _ in range(3)] == [4, 6, 8] and tensor._version == 3


def test_scipy_minimises_it_as_it_stands():
    optimize = need("scipy.optimize")
    function = jit(tercet.value_and_grad(lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)))
    np.testing.assert_allclose(optimize.minimize(function, np.zeros(4), jac=True).x, 1, 1e-5)
    assert traces(function) == 2


@on("cpu")
def test_it_drops_shares_and_fuses_and_reports_that(device):
    def function(x, w):
        tnp.exp(x).sum()
        hidden = tnp.maximum(x @ w + 1, 0)
        for _ in range(6):
            hidden = tnp.tanh(hidden @ w) * (x @ w + 1)
        return (hidden * hidden).sum()

    (compiled := jit(function))(x := Matrix(normal(0, (64, 64)), device=device), x.T)
    report = compiled.report()
    assert [step.split()[0] for step in report.steps] == ["product", *["product", "map"] * 5, "product", "reduction"]
    assert len(report.sources) == 4 and all("tercet_kernel" in source for source in report.sources)
    assert report.nbytes <= 6 * x.nbytes and f"{report.operations} operations in 13 steps" in str(report)


@on("cuda")
def test_a_replay_is_one_graph(device, monkeypatch):
    x, function = Matrix(normal(0, (9, 9)), device=device), jit(lambda: tnp.tanh(x @ x).sum(0) @ x)
    graphs, make = [], device._graph
    monkeypatch.setattr(device, "_graph", lambda calls: graphs.append(len(calls)) or make(calls))
    for _ in range(4):
        assert_same_bits(function().numpy(), (tnp.tanh(x @ x).sum(0) @ x).numpy())
    assert graphs == [len(function.report().steps)]


def test_many_shapes_share_their_memory_and_no_call_is_kept_alive():
    function, references = jit(lambda x: (x + x[::-1]).sum() * x), []
    gc.disable()
    try:
        for size in (*range(1000, 1100), 1000, 1099):
            references.append(weakref.ref(array := np.ones(size)))
            assert function(array)[0].item() == 2 * size
        del array
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()
    assert function.report().nbytes < 3 * 8 * 1100 and len(function._tracer._scopes[()].replays) == 64


@jit
def doubled(x):
    """Twice as much."""
    return x * 2


def test_it_is_named_pickled_and_copied_as_its_function():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice as much.")
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    for twin in (pickle.loads(pickle.dumps(jit(scaled))), copy.deepcopy(jit(scaled))):
        assert twin(Matrix(2.0, **HERE)).item() == 4


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="function: got int, expected something to call"):
        jit(3)
    with pytest.raises(TypeError, match="check: got 'yes'"):
        jit(scaled, check="yes")
    (endless := []).append(endless)
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        doubled(endless)
