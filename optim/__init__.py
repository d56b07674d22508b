"""Fused optimizers. The drop-in classes for PyTorch are in `tercet.optim.pytorch`."""

from . import schedules
from .algorithms import SGD, Adagrad, Adam, AdamW, Lion, RMSprop
from .optimizer import Optimizer
from .result import StepResult
from .scaler import LossScaler

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Lion", "LossScaler", "Optimizer", "RMSprop", "StepResult", "schedules"]
