"""Real MPI jobs."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.backends import missing, need
from tests.processes import TIMEOUT_SECONDS

ROOT = Path(__file__).resolve().parent.parent
# Open MPI wants leave for more ranks than cores, and for running as root.
_OPEN_MPI = {
    "OMPI_MCA_rmaps_base_oversubscribe": "true",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
# Without bytecode, compiling the package again is most of a rank's start.
_BYTECODE = {"PYTHONDONTWRITEBYTECODE": None, "PYTHONPYCACHEPREFIX": ROOT / ".pytest_cache" / "bytecode"}


def mpiexec():
    """The one beside this Python, where pip puts it, or else the system's."""
    need("mpi4py")
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    return found or missing("mpiexec", "it is not on the PATH; pip install mpich")


def start_ranks(count, *arguments, **options):
    """`python *arguments` on each rank, where `tests` can be imported. A variable that is None is removed."""
    return start_job([(count, arguments)], **options)


def start_job(parts, cwd=None, **environment):
    """Each part is a number of ranks, and their arguments to `python`."""
    words = [word for count, own in parts for word in (":", "-n", count, sys.executable, "-W", "error", *own)]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    bytecode = _BYTECODE if sys.dont_write_bytecode else {}
    variables = {**_OPEN_MPI, **os.environ, **bytecode, "PYTHONPATH": path, **environment}
    return subprocess.Popen(
        [mpiexec(), *map(str, words[1:])],
        env={name: str(value) for name, value in variables.items() if value is not None},
        cwd=cwd,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )


def wait_for(job):
    """A job that hangs is ended, and fails the test."""
    try:
        output, errors = job.communicate(timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGKILL)
        raise AssertionError("the job hung:\n" + "\n".join(job.communicate())) from None
    return subprocess.CompletedProcess(job.args, job.returncode, output, errors)


def run_ranks(count, *scripts, **options):
    """The scripts as one program on each rank, whatever its status."""
    return wait_for(start_ranks(count, "-c", "\n".join(map(textwrap.dedent, scripts)), **options))
