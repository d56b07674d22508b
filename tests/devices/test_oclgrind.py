"""The GPU schedule has no data race and no access out of bounds. The cases are in oclgrind_cases.py."""

import shutil
from pathlib import Path

import pytest

from tests.backends import missing, need
from tests.processes import finish, start_python


@pytest.fixture(scope="module")
def reports():
    """What Oclgrind wrote during each case, by name."""
    need("pyopencl")
    program = shutil.which("oclgrind") or missing("oclgrind", "it is not on the PATH")
    process = start_python(
        "from tests.devices.oclgrind_cases import CASES, PLANTED, main; main([*CASES, *PLANTED])",
        # Without --uniform-writes, two work-items that write the same value would pass.
        prefix=[program, "--data-races", "--uniform-writes"],
        options={"cwd": Path(__file__).parents[2]},
        PYOPENCL_NO_CACHE=1,
    )
    before, *sections = ("\n" + finish(process)[1]).split("\ncase ")
    assert before.strip() == ""
    return {name: report.strip() for name, _, report in (section.partition("\n") for section in sections)}


def test_every_case_is_clean(reports):
    from tests.devices.oclgrind_cases import CASES

    assert {name: reports[name] for name in CASES} == dict.fromkeys(CASES, "")


@pytest.mark.parametrize(("name", "complaint"), [("planted_overrun", "Invalid write"), ("planted_race", "data race")])
def test_a_planted_fault_is_reported(reports, name, complaint):
    assert complaint in reports[name]
