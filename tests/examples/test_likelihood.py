import runpy

import numpy as np

from tests.backends import need
from tests.project.checkout import ROOT


def test_the_fit_is_the_optimum_of_scipys_weibull_and_has_its_curvature(capsys):
    need("scipy")
    from scipy.stats import weibull_min

    example = runpy.run_path(str(ROOT / "examples" / "likelihood.py"), run_name="__main__")
    assert capsys.readouterr().out.count("+-") == 3
    load, time, failed = data = example["simulate"](1)
    estimates, errors = example["fit"](data)

    def cost(step):
        log_shape, log_scale, effect = estimates + step
        model = weibull_min(np.exp(log_shape), scale=np.exp(log_scale + effect * load))
        return -np.where(failed, model.logpdf(time), model.logsf(time)).sum()

    steps = 1e-4 * np.eye(3)
    assert max(abs(cost(a) - cost(-a)) / 2e-4 for a in steps) < 0.01
    curvature = [[(cost(a + b) - cost(a - b) - cost(b - a) + cost(-a - b)) / 4e-8 for a in steps] for b in steps]
    np.testing.assert_allclose(errors, np.sqrt(np.diag(np.linalg.inv(curvature))), rtol=1e-5)
    assert np.all(abs(estimates - list(example["TRUTH"].values())) < 4 * errors)
