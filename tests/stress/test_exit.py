"""The interpreter ends quietly, and with its own status, while work is in flight."""

from tests.backends import on
from tests.processes import finish, start_python
from tests.stress.loads import BACK_ENDS, IS_FULL

SCRIPT = """
import threading
from tests.train import sessions
from tests.stress.loads import guarded_adam, matrices

def stepper():
    optimizer, gradients = guarded_adam(matrices(device, (40_000, 7))), matrices(device, (40_000, 7), 1)
    return lambda: optimizer.step([gradient.copy() for gradient in gradients])

def forever(step, started):
    while True:
        step()
        started.set()

for _ in range(2):
    threading.Thread(target=forever, args=(stepper(), started := threading.Event()), daemon=True).start()
    started.wait()
if with_session:
    report = lambda session, state, loss, step: state.name == "COMPLETED" and print("completed", step)
    sessions.session(device).start(sessions.batches(4) * 20, progress=report)
step = stepper()
for _ in range(5):
    step()
"""
OPEN = """
from tests.backends import choose_cuda
choose_cuda()
"""


@on(*BACK_ENDS if IS_FULL else ("cpu", "pocl"))
def test_exit_with_queued_steps_daemon_threads_and_a_background_session(device, pytestconfig):
    for turn in range(6 if IS_FULL else 1):
        with_session = turn % 2 == 0 and (IS_FULL or str(device) == "cpu")
        chosen = f"device, with_session = {str(device), with_session}"
        output, errors = finish(start_python(OPEN, chosen, SCRIPT, options={"cwd": pytestconfig.rootpath}))
        assert (output.strip(), errors) == ("completed 20" if with_session else "", "")
