"""The built-in devices pass. TERCET_TEST_FULL=1 runs every case on each, which builds a thousand kernels apiece."""

import os
import re
from itertools import combinations, product

import pytest

from tercet import conformance
from tercet.conformance import setups
from tercet.conformance.operations import FAMILIES
from tercet.conformance.samples import DTYPES
from tercet.matrix.ops.arithmetic import UFUNCS
from tercet.matrix.ops.mathematics import OPERATIONS
from tercet.optim import Optimizer, algorithms
from tests.backends import OPENERS, on, open_backend
from tests.processes import run_python

QUICK, FULL = conformance.cases(), conformance.cases(full=True)

# Each skeleton in the GPU schedule, and the state that work-items share.
_GPU_SCHEDULE = "protocol|float32-(lengths|layouts|sum-|small|deep)|argmax|int8-state|nesterov|indexing|running"
# What differs on an inexact device with no float64.
_INEXACT = "protocol|float64|float32-(in-a-kernel|arithmetic|functions|sum-|norm2|small|normal)|int8-state|nesterov"
_INEXACT += "|trigonometry|rounding|add-at"


def chosen(backend):
    if os.environ.get("TERCET_TEST_FULL") == "1":
        return FULL
    pattern = {"pocl-gpu": _GPU_SCHEDULE, "rusticl": _INEXACT}.get(backend, "")
    return [case for case in QUICK if re.search(pattern, str(case))]


#: The numpy device compiles nothing, so it can afford the rest of the full form too.
BEYOND_QUICK = [case for case in FULL if not case.quick]


def features(cases):
    return dict.fromkeys(case.feature for case in cases)


@pytest.mark.parametrize(
    ("backend", "feature"), [(name, feature) for name in OPENERS for feature in features(chosen(name))]
)
def test_a_device_passes(backend, feature):
    assert_passes(open_backend(backend), chosen(backend), feature)


@pytest.mark.slow
@pytest.mark.parametrize("feature", features(BEYOND_QUICK))
def test_the_numpy_device_passes_the_full_form(feature):
    assert_passes(open_backend("numpy"), BEYOND_QUICK, feature)


@on("cpu", slow=["pocl", "pocl-gpu"])
def test_the_long_run_and_every_float32_gradient(device):
    assert_passes(device, [case for case in FULL if case.name == "transformer"], "training")
    assert_passes(device, [case for case in FULL if case.name.startswith("float32")], "gradients")


def assert_passes(device, cases, feature):
    results = [case.run(device) for case in cases if case.feature == feature]
    assert not [f"{result.case}: {result.failure}" for result in results if not result.passed]
    if device.info.exact:
        assert {result.same_bits for result in results} - {None} == {True}


def test_names_are_unique():
    assert len({str(case) for case in FULL}) == len(FULL)


def test_the_quick_form_touches_every_feature_dtype_and_optimizer():
    words = {word for case in QUICK for word in case.name.split("-")}
    built_in = {name for name, x in vars(algorithms).items() if isinstance(x, type) and issubclass(x, Optimizer)}
    assert {case.feature for case in QUICK} == {case.feature for case in FULL}
    assert words >= {*DTYPES, *FAMILIES, *built_in} - {"Optimizer"}


def test_every_elementwise_operation_has_a_reference():
    renamed = {"absolute": "abs", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}
    renamed |= {"equal": "eq", "not_equal": "ne"}
    built_in = {renamed.get(name, name.removeprefix("bitwise_")) for name in UFUNCS | OPERATIONS}
    built_in -= {"positive", "nextafter"}
    assert built_in <= {operation.name for family in FAMILIES.values() for operation in family}


def test_any_two_optimizer_options_meet():
    rows = list(setups.pairwise())
    for (i, first), (j, second) in combinations(enumerate(setups.LEVELS), 2):
        refused = setups.REFUSED if setups.Setup._fields[j] == "state" else set()
        assert {(row[i], row[j]) for row in rows} == set(product(first, second)) - refused


def test_it_needs_no_test_library():
    script = """
    import sys
    from tercet import conformance
    assert conformance.cases()[0].run("numpy").passed
    print(sorted({"pytest", "torch", "hypothesis"} & sys.modules.keys()))
    """
    assert run_python(script) == "[]"
