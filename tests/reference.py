"""Optimizers in float64, written from their papers. They share nothing with the library."""

import numpy as np


class ReferenceAdam:
    """Adam for one array. The options are attributes, and may change between steps."""

    def __init__(
        self,
        p,
        lr=1e-3,
        betas=(0.9, 0.999),
        eps=1e-8,
        weight_decay=0.0,
        decoupled_weight_decay=False,
        amsgrad=False,
        maximize=False,
    ):
        self.p = np.array(p, np.float64)
        self.m, self.v, self.v_max = (np.zeros_like(self.p) for _ in range(3))
        self.t = 0
        self.lr, self.betas, self.eps = lr, betas, eps
        self.weight_decay, self.decoupled_weight_decay = weight_decay, decoupled_weight_decay
        self.amsgrad, self.maximize = amsgrad, maximize

    def step(self, g):
        g = np.array(g, np.float64) * (-1 if self.maximize else 1)
        beta1, beta2 = self.betas
        self.t += 1
        shrink = self.lr * self.weight_decay * self.p if self.decoupled_weight_decay else 0
        if not self.decoupled_weight_decay:
            g = g + self.weight_decay * self.p
        self.m = beta1 * self.m + (1 - beta1) * g
        self.v = beta2 * self.v + (1 - beta2) * g**2
        if self.amsgrad:
            self.v_max = np.maximum(self.v_max, self.v)
        m_hat = self.m / (1 - beta1**self.t)
        v_hat = (self.v_max if self.amsgrad else self.v) / (1 - beta2**self.t)
        self.p = self.p - shrink - self.lr * m_hat / (np.sqrt(v_hat) + self.eps)
        return self.p


def reference_adam(start, gradients, **options):
    """The reference after one step for each gradient."""
    reference = ReferenceAdam(start, **options)
    for gradient in gradients:
        reference.step(gradient)
    return reference
