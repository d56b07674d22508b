"""One case, and how it is judged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..devices.protocol import Device
from ..devices.registry import get_device
from .trial import Failure, Trial


@dataclass(frozen=True)
class Result:
    """How one device did in one case."""

    case: Case
    #: What went wrong, or None.
    failure: str | None
    #: The worst error, in units in the last place.
    error: float
    #: Whether the bits were those of an exact device; None where they were not compared.
    same_bits: bool | None
    #: After a training run, the checksum of the device's weights and that of an exact device's.
    checksums: tuple[str, str] | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None


class Case:
    """One check of a feature. `str(case)` is unique, and suits a test's id."""

    def __init__(
        self, feature: str, name: str, check: Callable[[Trial], None], *, quick: bool = True, float64: bool = False
    ) -> None:
        self.feature = feature
        self.name = name
        self.quick = quick
        self._check = check
        self._needs_float64 = float64

    def run(self, device: str | Device) -> Result:
        """Try the case on a device. A fault in the device is reported in the result, and does not raise."""
        opened, reference = get_device(device), get_device("numpy")
        # The numpy device is inexact in its products alone, so it is held to the tight bounds too.
        trial = Trial(opened, str(self), strict=opened.info.exact or opened is reference, float64=opened.info.float64)
        try:
            if self._needs_float64 and not opened.info.float64:
                self._expect_refusal(trial)
            else:
                self._attempt(trial)
                if opened is reference:
                    # The numpy device supplies the expected bits, so comparing it with itself would show nothing.
                    trial.same_bits = False if trial.same_bits is False else None
                elif trial.outputs:
                    self._compare_bits(trial, reference)
        except Exception as error:
            failure = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
            return Result(self, failure, trial.worst, trial.same_bits, trial.checksums)
        return Result(self, None, trial.worst, trial.same_bits, trial.checksums)

    def _attempt(self, trial: Trial) -> None:
        try:
            with np.errstate(all="ignore"):
                self._check(trial)
            trial.verify_memory()
        finally:
            trial.device.forget()

    def _expect_refusal(self, trial: Trial) -> None:
        try:
            self._attempt(trial)
        except TypeError as error:
            if "float64" not in str(error):
                raise
        else:
            raise Failure("the device says that it has no float64, but did not refuse it")

    def _compare_bits(self, trial: Trial, reference: Device) -> None:
        twin = Trial(reference, str(self), strict=trial.strict, float64=trial.float64)
        try:
            self._attempt(twin)
        except Failure as failure:
            raise Failure(f"on the numpy device, which supplies the expected bits: {failure}") from None
        for (label, got), (_, expected) in zip(trial.outputs, twin.outputs, strict=True):
            trial.compare_bits(label, got, expected)

    def __str__(self) -> str:
        return f"{self.feature}/{self.name}"

    def __repr__(self) -> str:
        return f"<Case {self}>"
