"""A small training run in each precision mode, and the released checkpoints of those runs.

`python -m tests.formats.runs` writes the checkpoints of the current format version that do not exist yet.
"""

import hashlib
import math
from pathlib import Path

import numpy as np

import tercet
from tercet import Matrix
from tercet.formats.weights.checkpoint import VERSION
from tercet.kernels.dtypes import dtype_named
from tercet.optim import SGD, Adagrad, Adam, AdamW, Lion, RMSprop
from tercet.optim.schedules import Cosine, Warmup

RELEASED = Path(__file__).with_name("released")
#: Past one block of 8-bit state.
SHAPES = {"fc.weight": (7, 39), "fc.bias": (7,), "scale": ()}
METADATA = {"test_loss": 0.25, "best": math.inf, "epoch": 3, "labels": ["sévère", None, True]}
#: The weights' dtype, the optimizer and its options.
MODES = {
    "float64": ("float64", AdamW, {}),
    "float32": ("float32", Adam, {"amsgrad": True, "max_grad_norm": 1.0, "skip_nonfinite": True}),
    "float16-master": ("float16", AdamW, {}),
    "float16-stochastic": ("float16", SGD, {"rounding": "stochastic", "momentum": 0.9}),
    "float16-nearest": ("float16", Adagrad, {"rounding": "nearest"}),
    "bfloat16-master": ("bfloat16", AdamW, {}),
    "bfloat16-stochastic": ("bfloat16", AdamW, {"rounding": "stochastic", "state_dtype": "bfloat16"}),
    "bfloat16-nearest": ("bfloat16", Lion, {"rounding": "nearest"}),
    "bfloat16-state": ("float32", RMSprop, {"state_dtype": "bfloat16", "momentum": 0.5}),
    "int8-state": ("float32", AdamW, {"state_dtype": "int8"}),
}


def values(seed, shape, dtype):
    """From integer arithmetic, since NumPy does not promise to keep its random streams."""
    index = np.arange(math.prod(shape)) + 31 * seed + 5
    return ((index * index * 7919 % 509 - 254) / 256).astype(dtype_named(dtype)).reshape(shape)


class Run:
    def __init__(self, mode, device="numpy", *, blank=False):
        """A blank run has other weights and none of the options, so all of them must come from a checkpoint."""
        self.dtype, rule, options = MODES[mode]
        self.device = device
        self.params = self._arrays(99 if blank else 0)
        options = {} if blank else {"lr": 0.01, "seed": 7, "schedule": Warmup(2, Cosine(9)), **options}
        self.optimizer = rule(self.params, **options)

    def _arrays(self, seed):
        return {name: Matrix(values(seed, shape, self.dtype), device=self.device) for name, shape in SHAPES.items()}

    def train(self, steps):
        for _ in range(steps):
            step = self.optimizer.steps + 1
            self.optimizer.step(self._arrays(step) | ({"fc.bias": None} if step == 2 else {}))
        return self

    def save(self, file):
        tercet.save(file, model=self.params, optimizer=self.optimizer, metadata=METADATA)
        return self

    def load(self, file):
        assert tercet.load(file, model=self.params, optimizer=self.optimizer) == METADATA
        return self

    def digest(self):
        """Of the bits and dtypes of the weights and the state, and of the step counts."""
        digest, state = hashlib.sha256(), self.optimizer.state_dict()["state"]
        for name, param in self.params.items():
            for key, value in sorted({"": param.numpy(), **state[name]}.items()):
                array = np.asarray(value, np.int64 if key == "step" else None)
                digest.update(f"{key} {array.dtype} {array.shape}".encode() + array.tobytes())
        return digest.hexdigest()[:16]


if __name__ == "__main__":
    (folder := RELEASED / f"v{VERSION}").mkdir(parents=True, exist_ok=True)
    for name in MODES:
        if not (path := folder / f"{name}.safetensors").exists():
            run = Run(name).train(3).save(path)
            print(f'"{name}": ("{run.digest()}", "{run.train(3).digest()}"),')
