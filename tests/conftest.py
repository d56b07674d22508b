import os

import pytest
from hypothesis import settings

from tests import emulation
from tests.backends import OPENERS, choose_cuda, open_backend

os.environ.setdefault("RUSTICL_ENABLE", "llvmpipe")
os.environ.pop("TERCET_DEVICE", None)
choose_cuda()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Workers and their children inherit these. With every core in use, threads that spin only slow the others."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_report_header():
    return f"cuda: {choose_cuda()}"


def pytest_generate_tests(metafunc):
    is_chosen = any("device" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "device" in metafunc.fixturenames and not is_chosen:
        metafunc.parametrize("device", list(OPENERS), indirect=True)


@pytest.fixture(scope="session")
def device(request):
    """Each back end in turn."""
    return open_backend(request.param)


@pytest.fixture(autouse=True)
def _finish_emulated_work():
    """Work that nothing waited for still runs, so that a fault in it fails the test that queued it."""
    yield
    emulation.finish_all()
