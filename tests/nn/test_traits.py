"""What other packages learn of a layer holds for users' subclasses and wrappers too."""

import io

import numpy as np

import tercet
from tercet import nn


def network(seed):
    layers = nn.Conv2d(2, 3, 2, layout="NHWC"), nn.Flatten(), nn.Linear(12, 2)
    return nn.Sequential(*layers).to("numpy").initialize(seed)


class Wrapper:
    def __init__(self, model):
        self.model = model

    def __getattr__(self, name):
        return getattr(self.model, name)


def test_a_wrapper_saves_and_loads_gocunets_files_as_its_model_does():
    plain, wrapped, loaded = io.BytesIO(), io.BytesIO(), network(1)
    tercet.save(plain, network(0), format="gocunets")
    tercet.save(wrapped, Wrapper(network(0)), format="gocunets")
    assert wrapped.getvalue() == plain.getvalue()
    tercet.load(io.BytesIO(plain.getvalue()), Wrapper(loaded))
    assert loaded[2].weight.tolist() == network(0)[2].weight.tolist()


def test_nothing_is_assumed_of_the_shapes_of_a_subclass():
    class Own(nn.Linear):
        def __init__(self):
            self.weight, self.bias, self._traits = tercet.Parameter.ones((2, 3), device="numpy"), None, "mine"

    model = Own()
    session = tercet.TrainingSession(model, nn.MSELoss(), tercet.optim.SGD(model.parameters()))
    assert (session.input_shape, session.output_size) == (None, None)


def test_a_shape_may_hold_numpys_integers():
    class Shaped(np.ndarray):
        shape = property(lambda self: tuple(map(np.int64, np.ndarray.shape.__get__(self))))

    layer = nn.Linear(3, 2, bias=False, device="numpy")
    layer.load_state_dict({"weight": np.ones((2, 3), "float32").view(Shaped)})
    assert layer.weight.tolist() == [[1] * 3] * 2
