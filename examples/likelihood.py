"""Fit a Weibull model to lifetimes by maximum likelihood. The test ended before every part had failed.

SciPy's optimizer gets the gradient and the Hessian, which at the optimum also gives the standard errors.

python examples/likelihood.py
"""

from typing import Any

import numpy as np
from scipy.optimize import minimize

import tercet

TRUTH = {"log shape": 0.5, "log scale": 2.0, "effect of load": -0.7}
PARTS, END_OF_TEST = 2000, 10.0


def simulate(seed: int) -> tuple[Any, Any, Any]:
    """Each part's load, the time for which it was watched, and whether it failed in that time."""
    random, (log_shape, log_scale, effect) = np.random.default_rng(seed), TRUTH.values()
    load = random.normal(size=PARTS)
    life = np.exp(log_scale + effect * load) * random.weibull(np.exp(log_shape), PARTS)
    return load, np.minimum(life, END_OF_TEST), life < END_OF_TEST


def negative_log_likelihood(theta: Any, load: Any, time: Any, failed: Any) -> Any:
    log_shape, log_scale, effect = theta
    z = np.exp(log_shape) * (np.log(time) - log_scale - effect * load)
    log_hazard = log_shape + z - np.log(time)
    return np.sum(np.exp(z) - np.where(failed, log_hazard, 0))


def fit(data: tuple[Any, ...]) -> tuple[Any, Any]:
    """The estimates, and their standard errors."""
    cost, curvature = tercet.value_and_grad(negative_log_likelihood), tercet.hessian(negative_log_likelihood)
    best = minimize(cost, np.zeros(3), args=data, method="trust-exact", jac=True, hess=curvature)
    if not best.success:
        raise RuntimeError(best.message)
    return best.x, np.sqrt(np.diag(np.linalg.inv(curvature(best.x, *data).numpy())))


if __name__ == "__main__":
    for (name, truth), estimate, error in zip(TRUTH.items(), *fit(simulate(seed=0))):
        print(f"{name:15} {estimate:7.3f} +- {error:.3f}   (simulated with {truth})")
