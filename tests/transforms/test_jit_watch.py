"""A jitted function sees what changes around it, and what it changes is either replayed or taken back."""

import dataclasses
import functools
import itertools
import sys
import warnings
from collections import ChainMap, OrderedDict, UserDict
from types import MappingProxyType, ModuleType
from typing import NamedTuple

import numpy as np
import pytest

import tercet
import tercet.numpy as tnp
from tercet import Matrix, jit, nn, optim, scan
from tercet.kernels.skeletons import basic
from tests.arrays import normal
from tests.backends import on

X = Matrix([1.0, 2.0, 3.0], device="numpy")


def plain(function):
    return function


@dataclasses.dataclass
class Options:
    rate_a: float = 1.0


def computed_name():
    options = Options()
    return lambda x: x * getattr(options, "rate_" + "a".lower()), lambda: vars(options).update({"rate_a": 2.0})


def all_fields():
    options = Options()
    return lambda x: x * sum(dataclasses.asdict(options).values()), lambda: vars(options).update({"rate_a": 2.0})


def operator():
    class Scale:
        def __matmul__(self, x):
            return x * self.factor

    scale = Scale()
    scale.factor = 1
    return lambda x: scale @ x, lambda: vars(scale).update(factor=2)


def constructor():
    settings = [1]

    class Scale:
        def __init__(self):
            self.factor = settings[0]

    return lambda x: x * Scale().factor, lambda: settings.__setitem__(0, 2)


def tuples_method():
    settings = [1]

    class Point(NamedTuple):
        first: int

        def scaled(self):
            return self.first * settings[0]

    point = Point(1)
    return lambda x: x * point.scaled(), lambda: settings.__setitem__(0, 2)


def dicts_attribute():
    table = type("Table", (dict,), {})()
    table.factor = 1
    return lambda x: x * table.factor, lambda: vars(table).update(factor=2)


def same_length_set():
    chosen = {1}
    return lambda x: x * max(chosen), lambda: chosen.symmetric_difference_update({1, 2})


def order():
    table = OrderedDict(a=1, b=2)
    return lambda x: x * next(iter(table.values())), lambda: table.move_to_end("a")


def functions_attribute():
    def function(x):
        return x * getattr(function, "factor", 1)

    return function, lambda: vars(function).update(factor=2)


def default():
    def function(x, factor=1):
        return x * factor

    return function, lambda: setattr(function, "__defaults__", (2,))


def subclasses_attribute():
    kind = type("Special", (type("Base", (), {"factor": 1}),), {})
    item = kind()
    return lambda x: x * item.factor, lambda: setattr(kind, "factor", 2)


def shown(kind):
    table = {"a": 1}
    view = kind(table)
    inner = view.data if kind is UserDict else table
    return lambda x: x * sum(view if kind is dict.values else view.values()), lambda: inner.update(a=2)


def dispatch():
    settings, function = [1], functools.singledispatch(lambda x: x)
    function.register(Matrix, lambda x: x * settings[0])
    return lambda x: function(x), lambda: settings.__setitem__(0, 2)


def objects_in_an_array():
    options = np.array([Options()])
    return lambda x: x * options[0].rate_a, lambda: vars(options[0]).update({"rate_a": 2.0})


def member(kind):
    item = type("Item", (), {"factor": 1})()
    holder = kind([item])
    return lambda x: x * sum(each.factor for each in holder), lambda: vars(item).update(factor=2)


def modules_new_attribute():
    settings = ModuleType("settings")
    return lambda x: x * getattr(settings, "factor", 1), lambda: vars(settings).update(factor=2)


def vectorized():
    settings = [1]
    function = np.vectorize(lambda n: n * settings[0])
    return lambda x: x * function([1, 1, 1]), lambda: settings.__setitem__(0, 2)


def masked():
    values = np.ma.masked_invalid([1.0, np.nan])
    return lambda x: x * values.sum(), lambda: values.__setitem__(0, 2)


def partial_method():
    class Scale:
        factor = 1
        once = functools.partialmethod(lambda self, n, x: x * n * self.factor, 1)

    scale = Scale()
    return lambda x: scale.once(x), lambda: vars(scale).update(factor=2)


@pytest.mark.parametrize(
    "make",
    [
        *(computed_name, all_fields, operator, constructor, tuples_method, dicts_attribute, same_length_set, order),
        *(functions_attribute, default, subclasses_attribute, dispatch, objects_in_an_array),
        *(modules_new_attribute, vectorized, masked, partial_method),
        *(functools.partial(member, kind) for kind in (set, dict.fromkeys)),
        *(functools.partial(shown, kind) for kind in (UserDict, ChainMap, MappingProxyType, dict.values)),
    ],
)
def test_a_change_is_seen_however_the_function_gets_at_it(make):
    function, change = make()
    compiled = jit(function)
    assert [compiled(X)[0].item() for _ in range(4)] == [1] * 4 and len(compiled.report().traces) == 2
    change()
    assert compiled(X)[0].item() == 2


def test_a_module_that_is_imported_inside_is_followed(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("FACTOR = 1")
    monkeypatch.syspath_prepend(tmp_path)

    @jit
    def function(x):
        import late_settings

        return x * late_settings.FACTOR

    assert [function(X)[0].item() for _ in range(5)] == [1] * 5
    sys.modules["late_settings"].FACTOR = 2
    assert function(X)[0].item() == 2
    del sys.modules["late_settings"]


def test_a_forward_pass_may_read_its_sessions_count():
    class Warming(nn.Layer):
        def __init__(self):
            self.linear = nn.Linear(3, 1)

        def forward(self, x):
            return nn.Dropout(0.0)(self.linear(x)) * (1 + sessions[-1].step // 4)

    sessions, found = [], []
    for record in (False, True):
        model = Warming().initialize(0).to("numpy")
        sessions.append(tercet.TrainingSession(model, nn.MSELoss(), optim.Adam(model.parameters()), record=record))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            sessions[-1].run([(normal(0, (4, 3)), normal(1, (4, 1)))] * 10)
        found.append(tercet.checksum(model.parameters()))
    assert found[0] == found[1]


@on("cpu")
def test_a_dropout_that_is_made_inside_draws_new_masks(device):
    function = jit(lambda x: nn.Dropout(0.5)(x))
    with pytest.warns(RuntimeWarning, match="two traces"):
        assert len({tuple(function(Matrix.full(64, 1, device=device)).tolist()) for _ in range(4)}) == 4


@on("numpy", "pocl")
@pytest.mark.parametrize("is_loop", [False, True])
def test_a_numpy_array_counts_as_it_was_at_each_use(device, is_loop):
    unit = np.zeros(3, np.float32)

    def function(x, _=None):
        total = 0
        for at in range(3):
            unit[at] = 1
            total = total + (x * unit).sum() * 10**at
            unit[at] = 0
        return x, total

    compiled = (lambda x: scan(function, x, length=1)) if is_loop else jit(function)
    assert [compiled(X.to(device).astype("float32"))[1].item() for _ in range(4)] == [321] * 4


@pytest.mark.parametrize("read", [lambda h: h[0] > 2.5, lambda h: int(h[0]) % 4 == 3, lambda h: np.any(h > 2.5)])
@pytest.mark.parametrize("is_after", [False, True])
def test_a_branch_on_a_numpy_array_that_the_function_changes_is_not_built_in(read, is_after):
    def run(wrap):
        state = (np.zeros(3),)

        @wrap
        def function(x):
            before = read(state[0])
            state[0][...] += x
            return x * (2 if (read(state[0]) if is_after else before) else 1)

        return [function(X)[0].item() for _ in range(8)], state[0].tolist()

    with pytest.warns(RuntimeWarning, match=r"reads state\[0\], which it also changes"):
        assert run(jit) == run(plain)


def test_a_copy_of_a_numpy_weight_is_not_built_in_while_that_has_yet_to_move():
    def run(wrap):
        optimizer, found = optim.SGD([w := np.ones(3)], lr=0.0), []
        step = wrap(lambda g: (Matrix(w), optimizer.step([g]))[0])
        for number in range(8):
            optimizer.lr = 0.0 if number < 4 else 0.1
            found.append(step(np.ones(3)).tolist())
        return found

    with pytest.warns(RuntimeWarning, match="runs plainly"):
        assert run(jit) == run(plain)


def test_a_layers_own_bookkeeping_traces_nothing_again():
    class Net(nn.Layer):
        def __init__(self):
            self.linear, self.seen, self.history = nn.Linear(3, 1, dtype="float64", device="numpy"), 0, []

        def forward(self, x):
            return self.linear(x)

    function = jit(net := Net())
    for _ in range(6):
        net.seen += 3
        net.history.append(function(X[None]).item())
    assert len(function.report().traces) == 2


def test_a_definition_that_another_thread_has_made_again_is_the_same_work(monkeypatch):
    function = jit(lambda x: x.copy() * 2)
    for _ in range(3):
        monkeypatch.setattr(basic, "copy", functools.cache(basic.copy.__wrapped__))
        assert function(X).tolist() == [2, 4, 6]
    assert len(function.report().traces) == 2


def test_a_refused_call_leaves_numpys_arrays_and_generators_as_they_were():
    total, random = np.zeros(3), np.random.default_rng(0)

    def function(x, reads):
        total[:] = total + random.random()
        return x.sum().item() if reads else np.add(total, x, out=total)[:0]

    for reads, message in ((True, "cannot replay reading"), (False, "writes to total by both")):
        with pytest.raises(RuntimeError, match=message):
            jit(function)(X, reads)
    assert total.tolist() == [0] * 3 and random.random() == np.random.default_rng(0).random()


def test_a_table_that_a_cache_has_kept_from_a_refused_trace_has_its_values():
    table = functools.cache(lambda size: tnp.arange(size, device="numpy") * 2.0 + X)
    with pytest.raises(RuntimeError, match="cannot replay"):
        jit(lambda x: (x * table(3)).sum().item())(X)
    assert table(3).tolist() == [1, 4, 7]
    table.cache_clear()
    assert scan(lambda c, _: (c + table(3), None), X, length=2)[0].tolist() == [3, 10, 17]


def test_one_object_under_two_names_stays_one():
    def run(wrap):
        shared, other = {"w": X * 1}, {"w": X * 5}

        @wrap
        def closes_over(params):
            params["w"] = params["w"] + 1
            shared["new"] = shared["w"] * 2
            return shared["w"] + params["w"]

        @wrap
        def takes_both(a, b):
            a["w"] = a["w"] + 1
            return b["w"] * (2 if a is b else 3)

        is_same = wrap(lambda p, q: p * (p is q))
        found = [closes_over(params) for params in [shared] * 6 + [other] * 4 + [shared]]
        found += [takes_both(shared, second) for second in [shared] * 3 + [other] * 3 + [shared]]
        found += [is_same(X, second) for second in [X] * 3 + [X[:]] * 3]
        return [x.tolist() for x in (*found, *shared.values(), *other.values())]

    assert run(jit) == run(plain)


def test_a_slot_that_takes_turns_between_two_dicts_leaves_them_themselves():
    def run(wrap):
        first, second, found = {"w": X * 1}, {"w": X * 5}, []

        @wrap
        def step():
            current["w"] = current["w"] + 1
            return first["w"] + second["w"]

        for current in [first, second] * 5:  # noqa: B007
            found.append(step().tolist())
        return found

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        assert run(jit) == run(plain)


def test_a_body_with_a_hidden_counter_or_that_writes_to_its_inputs_is_refused():
    numbers, xs, total = itertools.count(), X * 1, np.zeros(3)
    bodies = {
        "is not the same each time": lambda c, x: (c + next(numbers), x),
        "writes into the memory of xs": lambda c, x: (c, xs[1:].__iadd__(x)),
        "writes into the NumPy array total": lambda c, x: (c, (np.add(total, c, out=total), x)[1]),
    }
    for message, body in bodies.items():
        with pytest.raises(RuntimeError, match=message):
            scan(body, X, xs)
    assert xs.tolist() == [1, 2, 3] and not total.any()


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x, n: np.array([x[0], x[1]]), "np.stack"),
        (lambda x, n: np.zeros(3).__setitem__(0, x.sum()), "cannot replay .*line"),
        (lambda x, n: [1, 2][n], r"pass int\(n\)"),
        (lambda x, n: optim.Adam([x]), "making an optimizer"),
    ],
)
def test_a_refusal_says_what_to_write_instead(function, advice):
    with pytest.raises(RuntimeError, match=advice):
        jit(function)(X, np.int64(1))
