import hashlib

import numpy as np
import pytest

from tercet import Matrix, checksum, nn


def test_it_is_the_hash_of_the_bytes_in_the_order_of_the_names(device):
    a, b = np.arange(6, dtype="float32").reshape(2, 3), np.arange(4)
    expected = hashlib.sha256(a.T.tobytes() + b.tobytes()).hexdigest()[:16]
    assert checksum({"z": b, "a": [Matrix(a, device=device).T, None]}) == checksum((a.T, b)) == expected
    assert checksum(np.float32(2)) == checksum(Matrix(2, "float32", device)) != checksum(2.0)


def test_a_layer_has_that_of_its_state_dict():
    layer = nn.BatchNorm(3, device="numpy")
    before = checksum(layer)
    assert before == checksum(layer.state_dict()) == checksum([layer])
    layer.running_mean[1] = 1
    assert checksum(layer) != before


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match=r"params\['name'\]: got str"):
        checksum({"name": "text"})
    with pytest.raises(TypeError, match="params: got dtype object"):
        checksum(np.array([object()]))
    (ring := []).append(ring)
    with pytest.raises(ValueError, match="holds itself"):
        checksum(ring)
