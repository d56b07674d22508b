"""Training: the session, its callbacks, MPI, and ready-made recipes."""

from .callbacks.control import Checkpoint, EarlyStopping
from .callbacks.reports import CsvLog, LossPlot, ProgressBar
from .mpi.communicator import Communicator
from .mpi.rendezvous import RankError
from .prediction import Predictions
from .state import State

__all__ = [
    "Checkpoint",
    "Communicator",
    "CsvLog",
    "EarlyStopping",
    "LossPlot",
    "Predictions",
    "ProgressBar",
    "RankError",
    "State",
]
