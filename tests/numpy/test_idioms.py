import re
import types

import numpy as np
import pytest

import tercet
import tercet.numpy as tnp
from tercet import Matrix
from tests.arrays import assert_same_bits_or_both_nan
from tests.backends import on
from tests.numpy import idioms
from tests.numpy.comparing import assert_same, far_device

each_line = pytest.mark.parametrize("line", idioms.SHARED + idioms.MAKING_IN_TERCET_ONLY, ids=lambda line: line[:40])


def by_numpy(line):
    if re.search(r"np\.cumulative", line) and not hasattr(np, "cumulative_sum"):
        pytest.skip("this NumPy is too old to say")
    with np.errstate(all="ignore"):
        return idioms.run(line, np, idioms.inputs())


def by(library, line, device):
    arrays = {name: Matrix(array, device=device) for name, array in idioms.inputs().items()}
    return idioms.run(line, library, arrays, **{"device": device} if library is tnp else {"like": arrays["a"]})


def leaves(result):
    return [leaf for item in result for leaf in leaves(item)] if isinstance(result, list | tuple) else [result]


@on("numpy", slow=["cpu"])
@each_line
def test_a_line_means_what_it_does_in_numpy(line, device):
    assert_same(by(tnp, line, device), by_numpy(line), device)


@pytest.mark.parametrize("line", [x for x in idioms.SHARED if "np.linspace(0" not in x], ids=lambda line: line[:40])
def test_numpys_own_functions_stay_on_a_device_that_numpy_cannot_reach(line):
    assert_same(by(np, line, far_device()), by_numpy(line), far_device())


@on(slow=["pocl-gpu"])
@pytest.mark.parametrize("line", idioms.INDEXING, ids=lambda line: line[:40])
def test_a_line_has_the_cpus_bits(line, device):
    for actual, expected in zip(leaves(by(tnp, line, device)), leaves(by(tnp, line, tercet.get_device("cpu")))):
        if isinstance(expected, Matrix):
            assert_same_bits_or_both_nan(actual.numpy(), expected.numpy())


def test_the_lines_use_every_name_that_numpy_has_too():
    used = set(re.findall(r"np\.(?:linalg\.)?(\w+)", " ".join(idioms.SHARED + idioms.MAKING_IN_TERCET_ONLY)))
    names = {
        name for name in [*tnp.__all__, *tnp.linalg.__all__] if not isinstance(getattr(tnp, name, 0), types.ModuleType)
    }
    assert names - used == {"erf", "lgamma", "logsumexp", "sigmoid", "softmax", "ndarray"}
