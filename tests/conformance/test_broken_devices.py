"""The suite rejects each kind of fault, and for the right reason."""

import pytest

from tercet import conformance
from tercet.conformance import Case
from tercet.kernels.update import rules
from tests.backends import on
from tests.conformance import broken

CASES = {str(case): case for case in conformance.cases(full=True)}
ADAM = "optimizers/Adam-float32-float32-gradients-decay-maximize-scale"
ADAGRAD64 = "optimizers/Adagrad-float64-float64-gradients-l1"


@pytest.mark.parametrize(
    ("fault", "name", "complaint"),
    [
        (broken.TrustsFreshMemory, "protocol/zeroing", "zeroed memory"),
        (broken.TrustsFreshMemory, "views/float32-fills", "1 zeros"),
        (broken.TrustsFreshMemory, ADAM, "got nan"),
        (broken.ReusesLiveMemory, "protocol/separate-allocations", "memory in use"),
        (broken.ForgetsBuffers, "protocol/bind-keeps-memory", "alone hold their inputs"),
        (broken.ForgetsBuffers, "protocol/batch-keeps-memory", "alone hold their inputs"),
        (broken.IgnoresOffsets, "protocol/transfers", "7 bytes after a write at 2"),
        (broken.BatchesBackwards, "protocol/batches", "a batch within a batch"),
        (broken.WrongMemoryError, "protocol/out-of-memory", "RuntimeError: status -4"),
        (broken.CannotCompile, "protocol/order", "DeviceError: no compiler"),
        (broken.StepsOneAhead, "adam_kernel/float32", "step 1"),
        (broken.StepsOneAhead, "adam_kernel/float16-master", "step 1"),
        (broken.DropsTail, "protocol/many-jobs", "a job of 4097 values"),
        (broken.DropsTail, "elementwise/float32-lengths", "at [4096] got nan"),
        (broken.DropsTail, ADAM, "long, step 1"),
        (broken.SinglePrecision, "adam_kernel/float64", "ulp where"),
        (broken.SinglePrecision, "elementwise/float64-functions", "ulp where"),
        (broken.SinglePrecision, ADAGRAD64, "ulp where"),
        (broken.OneNaN, "adam_kernel/float32", "got nan"),
        (broken.OneNaN, "elementwise/float32-arithmetic", "got nan"),
        (broken.OneNaN, "reductions/float32-softmax-rows", "got nan"),
        (broken.OneNaN, "random/float32-normal", "got nan"),
        (broken.OneNaN, ADAM, "got nan"),
        (broken.WritesPastTheEnd, "elementwise/float32-lengths", "past the end of a buffer of 4 bytes, at byte 4"),
        (broken.WritesPastTheEnd, "reductions/float32-softmax-rows", "past the end"),
        (broken.WritesToInputs, ADAM, "into an input"),
        (broken.RoundsProducts, "products/float32-vendor", "random gemm"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_fault_fails_a_quick_case(fault, name, complaint):
    assert CASES[name].quick
    result = CASES[name].run(fault())
    assert not result.passed
    assert complaint in result.failure


@pytest.mark.slow
def test_memory_that_is_merely_dirty_passes():
    results = conformance.run(broken.FullOfNaN())
    assert len(results) == len(conformance.cases())
    assert not [(result.case, result.failure) for result in results if not result.passed]


@pytest.mark.parametrize(
    ("fault", "name", "complaint"),
    [
        (broken.OneBitOff, "random/float32-normal", "claims to be exact"),
        (broken.OneBitOff, "protocol/exact-claim", "claims to be exact"),
        (broken.FlushesSubnormals, "casts/bfloat16-float32", "got 0.0"),
        (broken.FlushesSubnormals, "elementwise/float32-arithmetic", "0.0"),
    ],
)
def test_what_an_inexact_device_may_do_fails_one_that_claims_to_be_exact(fault, name, complaint):
    honest = CASES[name].run(fault())
    assert honest.passed, honest.failure
    assert complaint in CASES[name].run(fault(exact=True)).failure


def test_other_bits_are_reported_for_an_inexact_device():
    case = CASES["random/float32-normal"]
    assert [case.run(device).same_bits for device in (broken.OneBitOff(), broken.Sound(), "numpy")] == [
        False,
        True,
        None,
    ]


@on("cpu")
@pytest.mark.parametrize(
    ("old", "new", "name", "complaint"),
    [
        ("MATH(sqrt)(", "MATH(sqrtf)(", "adam_kernel/float64", "ulp where"),
        ("MATH(fmaf)(", "UNFUSED(", "protocol/exact-claim", "claims to be exact"),
    ],
)
def test_a_fault_in_compiled_code_fails(device, old, new, name, complaint):
    result = CASES[name].run(broken.Rewritten(device, old, new))
    assert complaint in result.failure


@on("cpu")
@pytest.mark.parametrize("name", ["training/mlp", "training/cnn"])
def test_a_run_shows_a_last_bit_on_an_exact_device_and_a_real_error_on_any(device, name):
    def result(fault, exact):
        return CASES[name].run(broken.Rewritten(device, "MATH(sqrtf)(", fault, exact=exact))

    honest = result("ROUNDED_TWICE(", exact=False)
    got, expected = honest.checksums
    assert CASES[name].quick and honest.passed and honest.same_bits is False and got != expected
    assert f"checksum is {got}, expected {expected}" in result("ROUNDED_TWICE(", exact=True).failure
    assert "the test loss" in result("ONE_PERCENT_OFF(", exact=False).failure


def test_a_wrong_formula_that_every_device_shares_fails(monkeypatch):
    right = rules.one_minus_power
    monkeypatch.setattr(rules, "one_minus_power", lambda beta, step: right(beta, step + 1))
    assert "step 1" in CASES[ADAM].run("numpy").failure


def test_float64_must_be_refused_clearly_by_a_device_without_it():
    device = broken.Sound(float64=False)
    assert CASES["adam_kernel/float64"].run(device).passed
    assert "did not refuse" in Case("test", "silent", lambda trial: None, float64=True).run(device).failure
    assert "TypeError" in Case("test", "vague", lambda trial: len(trial), float64=True).run(device).failure
