"""Fresh interpreters, for tests of what happens once in a process or could crash it."""

import os
import subprocess
import sys
import textwrap

TIMEOUT_SECONDS = 120

#: One step from zero, which must give -0.1.
FIRST_STEP = """
import numpy as np, tercet
p = np.zeros(5000, np.float32)
tercet.optim.Adam([p], lr=0.1).step([np.ones_like(p)])
assert np.all(np.abs(p + 0.1) < 1e-7), p
"""


def start_python(*scripts, prefix=(), options=None, **environment):
    """Start the scripts as one, with warnings as errors. A variable that is None is removed."""
    variables = {name: str(value) for name, value in {**os.environ, **environment}.items() if value is not None}
    command = [*prefix, sys.executable, "-W", "error", "-c", "\n".join(map(textwrap.dedent, scripts))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=variables, text=True, **pipes, **(options or {}))


def finish(process):
    """The standard output and standard error of a process that must succeed."""
    try:
        output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.communicate()
        raise
    assert process.returncode == 0, f"status {process.returncode}\n{output}\n{errors}"
    return output, errors


def run_python(*scripts, **environment):
    return finish(start_python(*scripts, **environment))[0].strip()
