"""A RowGradient updates its rows as a dense gradient would, and leaves every other row alone."""

import math
import pickle
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tercet
from tercet import Matrix, Parameter, RowGradient
from tercet.devices.runtime.launch import LaunchPlan
from tercet.optim import SGD, Adam, AdamW, LossScaler
from tercet.optim.schedules import Exponential
from tests.arrays import assert_close, assert_same_bits, normal, window
from tests.backends import need, on, open_backend
from tests.optim.formulas import FORMULAS, adam
from tests.optim.running import RULES, frozen, norm_of, snapshot, state_of
from tests.optim.test_own_optimizer import AdaBelief, adabelief
from tests.optim.test_steady_steps import plans  # noqa: F401 (a fixture)

SHAPE = (211, 37)


def draw(seed, count=90, shape=SHAPE, dtype="float32"):
    """Indices with repeats, some of them from the end, and their values."""
    rows = np.random.default_rng(seed).integers(-shape[0], shape[0], count)
    return rows, normal(seed, (*rows.shape, *shape[1:]), dtype)


def placed(device, rows, values):
    return RowGradient(Matrix(rows, device=device), Matrix(values, device=device))


def as_dense(rows, values, shape=SHAPE):
    dense = np.zeros(shape, "float32" if values.itemsize == 2 else values.dtype)
    np.add.at(dense, rows, values.astype(dense.dtype))
    return dense


class Lazy:
    """A formula in float64, whose weights and state move only in the rows that are named."""

    def __init__(self, formula, start, **options):
        self.formula, self.options, self.steps = formula, options, 0
        self.p = start.astype(np.float64)
        self.state = defaultdict(lambda: np.zeros_like(self.p))

    def step(self, rows, values, lr, weight_decay=0, l1_penalty=0, is_decoupled=False):
        self.steps += 1
        named = np.unique(np.asarray(rows) % len(self.p))
        g, p = as_dense(rows, values.astype(np.float64), self.p.shape)[named], self.p[named]
        g = g + l1_penalty * np.sign(p) + (0 if is_decoupled else weight_decay * p)
        state = defaultdict(float, {name: x[named] for name, x in self.state.items()})
        change = self.formula(g, state, self.steps, lr, **self.options)
        self.p[named] = p * (1 - lr * weight_decay * is_decoupled) - change
        for name, x in state.items():
            self.state[name][named] = x


@on("cpu", "numpy")
@pytest.mark.parametrize("rule", [*RULES, "AdaBelief"])
def test_every_optimizer_follows_its_formula_in_the_named_rows(device, rule):
    kind, options = RULES.get(rule, (AdaBelief, {"betas": (0.8, 0.9)}))
    options = {name: value for name, value in options.items() if name != "weight_decay"}
    start = normal(0, SHAPE, "float64")
    p, lazy = Matrix(start, device=device), Lazy(FORMULAS.get(kind.__name__, adabelief), start, **options)
    opt, named = kind([p], lr=0.05, weight_decay=0.1, l1_penalty=0.02, **options), np.zeros(len(start), bool)
    for step in range(1, 6):
        rows, values = draw(step, dtype="float64")
        opt.step([placed(device, rows, values)])
        lazy.step(rows, values, 0.05, 0.1, 0.02, opt.decoupled_weight_decay)
        named[rows] = True
    assert_close(p.numpy(), lazy.p, atol=1e-12)
    assert_same_bits(p.numpy()[~named], start[~named])
    assert not any(x[~named].any() for name, x in state_of(opt).items() if name != "step")


def test_adam_matches_pytorchs_sparse_adam():
    """PyTorch adds eps before it corrects the bias, so the same step needs that eps divided by the correction."""
    torch = need("torch")
    ours = normal(0, SHAPE, "float64")
    theirs = torch.tensor(ours, requires_grad=True)
    opt, peer = Adam([ours], 0.05), torch.optim.SparseAdam([theirs], 0.05, eps=0.01)
    for step, count in enumerate([90, 5, 0, 300, 90, 1], 1):
        rows, values = map(torch.tensor, draw(step, count, dtype="float64"))
        opt.eps = 0.01 / math.sqrt(1 - 0.999**step)
        opt.step([RowGradient(rows, values)])
        theirs.grad = torch.sparse_coo_tensor(rows[None] % SHAPE[0], values, SHAPE, check_invariants=True)
        peer.step()
    assert_close(ours, theirs.detach(), atol=1e-12)
    for name in ("exp_avg", "exp_avg_sq"):
        assert_close(state_of(opt)[name], peer.state[theirs][name], atol=1e-12)


def assert_steps_are_the_dense_ones(p, gradients, place, kind=Adam, **options):
    """Each step is repeated densely on the CPU, from the same weights and state."""
    opt, shape = kind([p], lr=0.05, weight_decay=0.1, **options), tuple(p.shape)

    def arrays(weight, optimizer):
        state = {name: x for name, x in state_of(optimizer).items() if name != "step"}
        return state | {"weight": np.array(weight if isinstance(weight, np.ndarray) else weight.numpy())}

    for rows, values in gradients:
        expected = arrays(p, opt)
        dense = expected["weight"].copy()
        twin = kind([dense])
        twin.load_state_dict(opt.state_dict())
        twin.step([as_dense(rows, values, shape)])
        for name, x in arrays(dense, twin).items():
            expected[name][rows] = x[rows]
        opt.step([place(rows, values)])
        assert frozen(arrays(p, opt)) == frozen(expected)


def test_every_device_gives_the_bits_of_a_dense_step(device):
    """A GPU sorts more than 256 rows, and a run of more than 4,096 equal ones takes it two launches."""
    gradients = [draw(1), draw(2, 0), draw(3, 700), (np.full(4200, -3), normal(4, (4200, SHAPE[1])))]
    p = Matrix(normal(0, SHAPE), device=device)
    assert_steps_are_the_dense_ones(p, gradients, lambda *pair: placed(device, *pair))


@on("cpu", "numpy", slow=["pocl-gpu", "cuda"])
@pytest.mark.parametrize(
    ("weights", "values", "options"),
    [
        ("float16", "float16", {}),
        ("bfloat16", "bfloat16", {}),
        ("bfloat16", "float32", {"rounding": "stochastic", "state_dtype": "bfloat16"}),
        ("float32", "float64", {"maximize": True}),
    ],
)
def test_every_precision_gives_the_bits_of_a_dense_step(device, weights, values, options):
    p, gradients = Matrix(normal(0, SHAPE, weights), device=device), [draw(n, 150, dtype=values) for n in (1, 2, 3)]
    assert_steps_are_the_dense_ones(p, gradients, lambda *pair: placed(device, *pair), **options)


LAYOUTS = {
    "one axis": ((211,), lambda x: x),
    "one axis, backwards": ((422,), lambda x: x[::-2]),
    "whole SIMD blocks": ((50, 272), lambda x: x),
    "transposed": ((37, 211), lambda x: x.T),
    "some columns": ((211, 40), lambda x: x[:, 3:]),
    "three axes, shuffled": ((6, 70, 10), lambda x: x.transpose(1, 2, 0)[::-1, ::2]),
    "no columns": ((9, 0), lambda x: x),
}


@on("cpu", "numpy", slow=["pocl-gpu", "cuda"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_parameters_of_any_layout(device, layout):
    shape, select = LAYOUTS[layout]
    base, outside = Matrix(normal(0, shape), device=device), np.ones(shape, bool)
    p, select(outside)[...] = window(base, select), False
    gradients = [draw(n, shape=p.shape) for n in (1, 2)]
    assert_steps_are_the_dense_ones(p, gradients, lambda *pair: placed(device, *pair))
    assert_same_bits(base.numpy()[outside], normal(0, shape)[outside])


@given(st.data())
def test_any_numpy_parameter_and_indices(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 20), min_size=1, max_size=3)))
    p = normal(0, shape).copy(order=data.draw(st.sampled_from("CF")))
    gradients = []
    for seed in range(3):
        index_shape = tuple(data.draw(st.lists(st.integers(0, 9), max_size=2)))
        rows = np.random.default_rng(data.draw(st.integers(0, 99))).integers(-shape[0], shape[0], index_shape)
        gradients.append((rows, normal(seed, (*index_shape, *shape[1:]))))
    assert_steps_are_the_dense_ones(p, gradients, RowGradient)


def test_complex_parameters():
    p = normal(0, (211, 2)).view(np.complex64)[:, 0]
    pairs = np.stack([p.real, p.imag], 1)
    rows, values = draw(1, shape=pairs.shape)
    Adam([p]).step([RowGradient(rows, values.view(np.complex64)[:, 0])])
    Adam([pairs]).step([RowGradient(rows, values)])
    assert_same_bits(np.stack([p.real, p.imag], 1), pairs)


FORMS = {
    "list": lambda rows, _: rows.tolist(),
    "tuple": lambda rows, _: tuple(rows.tolist()),
    "uint64": lambda rows, _: rows.astype(np.uint64),
    "int16, in Fortran order": lambda rows, _: rows.astype(np.int16, order="F"),
    "uint8 Matrix": lambda rows, device: Matrix(rows.astype(np.uint8), device=device),
    "transposed Matrix": lambda rows, device: Matrix(rows.T.copy(), device=device).T,
}


@on("cpu", slow=["pocl", "cuda"])
@pytest.mark.parametrize("form", FORMS)
def test_indices_in_any_form_and_strided_values(device, form):
    rows, values = draw(1, (6, 15))

    def place(rows, values):
        return RowGradient(FORMS[form](rows, device), Matrix(values.T.copy(), device=device).T)

    assert_steps_are_the_dense_ones(Matrix(normal(0, SHAPE), device=device), [(rows % SHAPE[0], values)], place)


def test_repeats_are_summed_in_the_order_of_the_indices():
    p = np.zeros(3, np.float32)
    SGD([p], 1.0).step([RowGradient([2, 0, -1, 0, 2, -3], np.array([2**30, 1, -(2**30), 2**30, 1, -(2**30)], "f"))])
    assert p.tolist() == [0, 0, -1]


def test_values_may_be_rows_of_the_parameter_itself():
    p = normal(0, SHAPE)
    SGD([p], 1.0).step([RowGradient(np.arange(SHAPE[0]), p[::-1])])
    assert_same_bits(p, normal(0, SHAPE) - normal(0, SHAPE)[::-1])


@on("cpu", "numpy", "pocl")
def test_the_kind_of_each_gradient_may_change_at_any_step(device):
    starts = {name: normal(seed, SHAPE) for seed, name in enumerate("abc")}
    params = {name: Parameter(start, device=device) for name, start in starts.items()}
    groups = [{"params": {"a": params["a"]}, "lr": 0.02}, {"params": {name: params[name] for name in "bc"}}]
    opt = AdamW(groups, 0.05, (0.8, 0.9), weight_decay=0.1, schedule=Exponential(0.9))
    lazies = {name: Lazy(adam, start, betas=(0.8, 0.9)) for name, start in starts.items()}
    for step, kinds in enumerate(["ddd", "ddd", "rdd", "rdd", "-dd", "rdd", "drd", "r-r", "-rr", "rrr", "---", "ddd"]):
        for seed, (name, kind) in enumerate(zip(params, kinds), 3 * step):
            rows, values = draw(seed) if kind == "r" else (np.arange(SHAPE[0]), normal(seed, SHAPE))
            gradient = placed(device, rows, values)
            params[name].grad = {"r": gradient, "d": gradient.values, "-": None}[kind]
            if kind != "-":
                lazies[name].step(rows, values, (0.02 if name == "a" else 0.05) * 0.9**step, 0.1, is_decoupled=True)
        opt.step()
    for name, p in params.items():
        assert_close(p.numpy(), lazies[name].p, atol=2e-5)
        assert state_of(opt, name)["step"] == lazies[name].steps


def clipped_run(devices, counts, resume_at=None):
    """Two tables around a dense parameter. The norms, and all weights and state."""
    shapes, norms = [SHAPE, (9000,), (1000, 16)], []
    params = [Matrix(normal(0, shape), device=device) for shape, device in zip(shapes, devices)]
    opt = Adam(params, 0.05, max_grad_norm=1.0)
    for step, count in enumerate(counts):
        if step == resume_at:
            params, opt = pickle.loads(pickle.dumps((params, opt)))
        first, last = (placed(devices[at], *draw(step, count, shapes[at])) for at in (0, 2))
        norms.append(opt.step([first, Matrix(normal(step, 9000), device=devices[1]), last]).grad_norm)
    return norms, snapshot(params, opt)


@on("numpy", "pocl-gpu", slow=["pocl", "rusticl", "cuda"])
def test_the_norm_has_the_same_bits_on_any_devices(device):
    cpu, counts = open_backend("cpu"), [700, 0, 3]
    expected = clipped_run([cpu] * 3, counts)
    assert clipped_run([device] * 3, counts) == clipped_run([device, cpu, cpu], counts) == expected


def test_a_resumed_run_has_the_same_bits_whatever_came_before():
    devices, counts = [open_backend("cpu")] * 3, [5000, 10, 700, 300]
    assert clipped_run(devices, counts, resume_at=2) == clipped_run(devices, counts)


@on("cpu", "numpy")
@pytest.mark.parametrize("count", [0, 700])
def test_clipping_uses_the_summed_rows_and_the_dense_gradients(device, count):
    (rows, values), g = draw(1, count), normal(2, 500)
    table, bias = Matrix.zeros(SHAPE, device=device), Matrix.zeros(500, device=device)
    opt = SGD([table, bias], 1.0, max_grad_norm=2.0)
    # A norm must keep nothing of the step before.
    opt.lr = 0
    opt.step([placed(device, *draw(3, 900)), Matrix(g, device=device)])
    opt.lr = 1
    result = opt.step([placed(device, rows, 8 * values), Matrix(8 * g, device=device)], grad_scale=8)
    norm = norm_of(as_dense(rows, values), g)
    assert_close(result.grad_norm, norm, rtol=1e-6)
    assert_close(table.numpy(), -2 / norm * as_dense(rows, values), rtol=1e-5)
    assert_close(bias.numpy(), -2 / norm * g, rtol=1e-5)


@on("cpu", "numpy")
def test_a_loss_scaler_skips_a_sum_that_is_not_finite(device):
    params = [Matrix(normal(0, SHAPE), device=device), Matrix(normal(1, 5), device=device)]
    opt, scaler, g = Adam(params), LossScaler(4.0), Matrix(normal(2, 5), device=device)
    before = snapshot(params, opt)
    assert scaler.step(opt, [placed(device, np.array([3, 3]), np.full((2, 37), 3e38, "float32")), g]).skipped
    assert (snapshot(params, opt), scaler.scale) == (before, 2.0)
    # This sum would overflow in float16.
    result = scaler.step(opt, [placed(device, np.array([3, 3]), np.full((2, 37), 60000, "float16")), None])
    assert (result.skipped, opt.steps) == (False, 1)
    assert_close(result.grad_norm, 60000 * math.sqrt(37), rtol=1e-6)


@on("cpu", "pocl-gpu")
def test_one_plan_serves_any_number_of_rows(device, plans):  # noqa: F811
    opt = Adam([Matrix(normal(0, shape), device=device) for shape in (SHAPE, 5)], max_grad_norm=1.0)
    for step, count in enumerate([90, 1, 0, 3000, 255, 257]):
        opt.step([placed(device, *draw(step, count)), Matrix(normal(step, 5), device=device)])
    assert len(plans) == 1


def test_no_launch_grows_with_the_table(monkeypatch):
    work, bind = [], LaunchPlan.bind
    for method in (bind, LaunchPlan.run):

        def counting(plan, *arguments, method=method):
            work.append(plan._launch.work)
            return method(plan, *arguments)

        monkeypatch.setattr(LaunchPlan, method.__name__, counting)

    def work_for(length):
        opt = AdamW([Matrix.zeros((length, 37), device="cpu")], max_grad_norm=1.0)
        work.clear()
        opt.step([RowGradient(*draw(1))])
        return set(work)

    assert work_for(211) == work_for(50_000) != set()


ROWS, VALUES = draw(1, 4)
REFUSED = {
    "past the end": ([0, 1, 2, 211], VALUES, IndexError, "rows .* 'b': got 211, expected values from -211 to 210"),
    "before the start": (Matrix([0, -212, 1, 2], "int32", "cpu"), VALUES, IndexError, "rows .* 'b': got -212"),
    "float indices": (ROWS * 1.0, VALUES, IndexError, "rows .* 'b': got float64 values, expected integers"),
    "a mask": (Matrix(ROWS > 0, device="cpu"), VALUES, IndexError, "rows .* 'b': got dtype bool, expected"),
    "no indices": (None, VALUES, IndexError, "rows .* 'b': got object values, expected integers"),
    "ragged indices": ([[0, 1], [2]], VALUES, IndexError, r"rows .* 'b': got \[\[0, 1\], \[2\]\], expected an array"),
    "indices elsewhere": (Matrix(ROWS, device="numpy"), VALUES, ValueError, "rows .* 'b' is on device numpy but the"),
    "too few values": (ROWS, VALUES[:3], ValueError, r"values .* 'b': got shape \(3, 37\), expected \(4, 37\)"),
    "one row for all": (ROWS, VALUES[0], ValueError, r"values .* 'b': got shape \(37,\), expected \(4, 37\)"),
    "integer values": (ROWS, VALUES.astype("int32"), TypeError, "values .* 'b': got dtype int32, expected"),
    "complex values": (ROWS, VALUES * 1j, TypeError, "values .* 'b': got dtype complex64"),
    "no values": (ROWS, None, TypeError, "values .* 'b': got None, expected an array"),
    "a list of values": (ROWS, VALUES.tolist(), TypeError, "values .* 'b': got list, expected a Matrix"),
    "values elsewhere": (ROWS, Matrix(VALUES, device="numpy"), ValueError, "values .* 'b' is on device numpy but"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refused_gradient_changes_nothing(case):
    rows, values, error, message = REFUSED[case]
    runs = []
    for is_disturbed in (True, False):
        params = {name: Matrix(normal(0, SHAPE), device="cpu") for name in "ab"}
        opt, good = Adam(params), RowGradient(ROWS, VALUES)
        opt.step([good, good])
        if is_disturbed:
            with pytest.raises(error, match=message):
                opt.step([good, RowGradient(rows, values)])
        opt.step([good, good])
        runs.append(snapshot(params, opt))
    assert runs[0] == runs[1]


def test_a_parameter_without_axes_has_no_rows():
    with pytest.raises(ValueError, match=r"parameter 0: got a RowGradient for a parameter of shape \(\)"):
        SGD([np.zeros((), "float32")]).step([RowGradient(0, np.float32(1))])


def test_8_bit_state_is_refused_for_the_table_alone():
    params = {"table": normal(0, SHAPE), "other": normal(1, SHAPE)}
    opt = Adam([{"params": {"table": params["table"]}}, {"params": {"other": params["other"]}, "state_dtype": "int8"}])
    opt.step([RowGradient(ROWS, VALUES), normal(2, SHAPE)])
    before = snapshot(params, opt)
    with pytest.raises(ValueError, match=r"'other': got a RowGradient with state_dtype='int8'.*expected a dense"):
        opt.step([RowGradient(ROWS, VALUES)] * 2)
    assert snapshot(params, opt) == before


def test_a_dict_may_have_none_for_names_that_the_optimizer_lacks():
    p = np.zeros(3, "float32")
    opt = SGD({"p": p}, 1.0)
    opt.step({"frozen": None, "p": np.ones_like(p)})
    opt.step({"frozen": None, "p": None})
    with pytest.raises(ValueError, match=r"missing: 'p'; unexpected: 'q'$"):
        opt.step({"frozen": None, "q": np.ones_like(p)})
    assert p.tolist() == [-1] * 3


def test_a_live_tape_keeps_the_rows_that_it_saw():
    p = Matrix(normal(0, SHAPE), device="cpu")
    _, pull_back = tercet.vjp(lambda x: x * p, p.copy())
    SGD([p], 1.0, max_grad_norm=1.0).step([RowGradient(ROWS, VALUES)])
    assert_same_bits(pull_back(Matrix.full(SHAPE, 1.0, device="cpu"))[0].numpy(), normal(0, SHAPE))
