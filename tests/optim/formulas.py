"""Every optimizer and common option in float64, written from the papers and PyTorch's documentation."""

from collections import defaultdict

import numpy as np


def adam(g, s, t, lr, betas, eps=1e-8, amsgrad=False):
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    s["v"] = betas[1] * s["v"] + (1 - betas[1]) * g**2
    s["most"] = np.maximum(s["most"], s["v"])
    return lr * s["m"] / (1 - betas[0] ** t) / (np.sqrt(s["most" if amsgrad else "v"] / (1 - betas[1] ** t)) + eps)


def sgd(g, s, t, lr, momentum=0, dampening=0, nesterov=False):
    s["b"] = g if t == 1 else momentum * s["b"] + (1 - dampening) * g
    return lr * (g + momentum * s["b"] if nesterov else s["b"])


def rmsprop(g, s, t, lr, alpha, eps=1e-8, centered=False, momentum=0):
    s["v"] = alpha * s["v"] + (1 - alpha) * g**2
    s["mean"] = alpha * s["mean"] + (1 - alpha) * g
    s["b"] = momentum * s["b"] + g / (np.sqrt(s["v"] - centered * s["mean"] ** 2) + eps)
    return lr * s["b"]


def adagrad(g, s, t, lr, lr_decay, initial_accumulator_value, eps=1e-10):
    s["sum"] = s["sum"] + g**2
    return lr / (1 + (t - 1) * lr_decay) * g / (np.sqrt(initial_accumulator_value + s["sum"]) + eps)


def lion(g, s, t, lr, betas=(0.9, 0.99)):
    direction = np.sign(betas[0] * s["m"] + (1 - betas[0]) * g)
    s["m"] = betas[1] * s["m"] + (1 - betas[1]) * g
    return lr * direction


FORMULAS = {"Adam": adam, "AdamW": adam, "SGD": sgd, "RMSprop": rmsprop, "Adagrad": adagrad, "Lion": lion}


def follow(formula, start, grads, lr, weight_decay=0, l1_penalty=0, maximize=False, max_grad_norm=None, **options):
    """The parameter after one step for each gradient. A formula gives what is subtracted from it."""
    is_decoupled = options.pop("decoupled_weight_decay", False)
    p, state = np.asarray(start).astype(np.float64), defaultdict(float)
    for t, g in enumerate(grads, 1):
        g = np.asarray(g).astype(np.float64) * (-1 if maximize else 1)
        if max_grad_norm is not None:
            g = g * min(1, max_grad_norm / (np.linalg.norm(g) + 1e-6))
        g = g + l1_penalty * np.sign(p) + (0 if is_decoupled else weight_decay * p)
        p = p - (lr * weight_decay * p if is_decoupled else 0) - formula(g, state, t, lr, **options)
    return p
