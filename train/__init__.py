"""Training: the session, its callbacks, and ready-made recipes."""

from .callbacks import Checkpoint, EarlyStopping
from .reports import CsvLog, LossPlot, ProgressBar
from .state import State

__all__ = ["Checkpoint", "CsvLog", "EarlyStopping", "LossPlot", "ProgressBar", "State"]
