"""Fits the four rates of the Lotka-Volterra equations to noisy counts of prey and predators, on every device.

python examples/ode.py [DEVICE ...]
"""

import sys
from typing import Any

import numpy as np

import tercet

TRUE_RATES, START, STEPS, DT = (1.1, 0.4, 0.1, 0.4), (10.0, 5.0), 300, 0.05


def solve(rates: Any, start: Any) -> Any:
    """The populations after each step of the classical Runge-Kutta method."""

    def slope(y: Any) -> Any:
        return np.stack([y[0] * (rates[0] - rates[1] * y[1]), y[1] * (rates[2] * y[0] - rates[3])])

    def step(y: Any, _: None) -> Any:
        k1 = slope(y)
        k2 = slope(y + DT / 2 * k1)
        k3 = slope(y + DT / 2 * k2)
        y = y + DT / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + DT * k3))
        return y, y

    return tercet.scan(step, start, length=STEPS)[1]


def fit(device: tercet.Device) -> tercet.Matrix:
    start, noise = tercet.Matrix(START, "float32", device), tercet.Matrix.normal((STEPS, 2), seed=0, device=device)
    counts = tercet.jit(lambda rates: solve(rates, start) * np.exp(0.1 * noise))(
        tercet.Matrix(TRUE_RATES, "float32", device)
    )
    # Their logarithms are fitted, so that the rates stay positive.
    logs = tercet.log(tercet.Matrix([0.9, 0.5, 0.13, 0.5], "float32", device))
    optimizer = tercet.optim.Adam([logs], lr=0.02)

    def loss(logs: Any) -> Any:
        return np.mean(np.log(solve(np.exp(logs), start) / counts) ** 2)

    @tercet.jit
    def improve() -> None:
        optimizer.step([tercet.grad(loss)(logs)])

    for _ in range(2000):
        improve()
    return tercet.exp(logs)


def main(names: list[str]) -> None:
    print(f"{'true':10}", *(f"{rate:.3f}" for rate in TRUE_RATES))
    for device in map(tercet.get_device, names) if names else (x for x in tercet.list_devices() if x.info.exact):
        rates = fit(device)
        print(f"{device!s:10}", *(f"{rate:.3f}" for rate in rates.tolist()), "checksum", tercet.checksum([rates]))


if __name__ == "__main__":
    main(sys.argv[1:])
