"""Files that Tercet once wrote, which every later release must open. Never write them again, or change a digest."""

import numpy as np
import pytest

import tercet
from tests.formats.runs import METADATA, MODES, RELEASED, Run, values
from tests.formats.samples import assert_same_weights

#: Of the run as it was saved, and three steps later.
VERSION_1 = {
    "float64": ("bf9ac73d41887ffb", "bad58ffd4b109ad2"),
    "float32": ("49f27d3a4f838fbc", "4b06b561892fddcd"),
    "float16-master": ("a9e224d98d437161", "c1849b7f48006ebb"),
    "float16-stochastic": ("9d8e90b86d4406ab", "69a465a74f94fdba"),
    "float16-nearest": ("c8766083aaaff86b", "db4b6fba8c3b871a"),
    "bfloat16-master": ("697ecaf864c8c15b", "cb000a06876ff635"),
    "bfloat16-stochastic": ("5fb6061cc985e4cd", "068ec64715a6508e"),
    "bfloat16-nearest": ("ff8f6e108c7767dd", "ab30a71a8292bd0d"),
    "bfloat16-state": ("8b65ab549b1ccdf8", "1c40b80d4173b55f"),
    "int8-state": ("97d94663e79ad1df", "8d7df184075cd126"),
}
WEIGHTS = {
    "conv.weight": values(0, (2, 3, 4, 5), "float32"),
    "complex64": values(1, (4,), "float32").view("complex64"),
    "complex128": values(2, (2, 4), "float64").view("complex128"),
    "count": np.array(2**40),
    "empty": np.zeros((0, 3), bool),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_version_1_checkpoint_opens_whole_and_continues_with_known_bits(mode):
    run = Run(mode, blank=True).load(RELEASED / "v1" / f"{mode}.safetensors")
    assert (run.digest(), run.train(3).digest()) == VERSION_1[mode]


@pytest.mark.parametrize("name", ["weights.npz", "nhwc.safetensors"])
def test_version_1_weights_open_whole(name):
    assert_same_weights(tercet.read_weights(RELEASED / "v1" / name), WEIGHTS)
    assert tercet.load(RELEASED / "v1" / name) == METADATA
