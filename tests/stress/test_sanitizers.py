"""The quick form of scripts/sanitize.py, planted faults included."""

import pytest

from scripts import sanitize
from tests.backends import missing
from tests.stress.loads import IS_FULL


@pytest.mark.slow
@pytest.mark.parametrize("name", sanitize.BUILDS)
def test_the_pool_and_the_generated_c_are_clean(name, monkeypatch, pytestconfig):
    if sanitize.runtime_of(sanitize.BUILDS[name]) is None:
        missing("sanitizers", f"gcc has no {sanitize.BUILDS[name].runtime}")
    monkeypatch.chdir(pytestconfig.rootpath)
    assert sanitize.check(name, "usual" if IS_FULL else "quick") is None
