"""Training: the session, its callbacks, MPI, and ready-made recipes."""

from .callbacks import Checkpoint, EarlyStopping
from .meetings import RankError
from .mpi import Communicator
from .reports import CsvLog, LossPlot, ProgressBar
from .state import State

__all__ = ["Checkpoint", "Communicator", "CsvLog", "EarlyStopping", "LossPlot", "ProgressBar", "RankError", "State"]
