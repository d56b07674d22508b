import numpy as np
import pytest

from tercet.kernels.math.random import name_key, step_key
from tercet.train.recipes import batches as module
from tercet.train.recipes.batches import Batches, Examples, shuffled


def numbered(count):
    return Examples(np.arange(count)[:, None].repeat(3, axis=1), np.arange(count), 1.0)


def rows(batches, step):
    listed = [(np.asarray(x), y) for x, y in batches.rest_of_epoch(step)]
    assert all(np.array_equal(x[:, 0], y) for x, y in listed)
    return [y.tolist() for _, y in listed]


def test_the_shuffle_is_plain_integer_arithmetic():
    def key(row):
        z = (row * 0x9E3779B97F4A7C15 + step_key(step_key(7, name_key("shuffle")), 3)) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    assert shuffled(np.arange(500), 7, 3).tolist() == sorted(range(500), key=key)


def test_seeds_and_epochs_shuffle_independently():
    orders = [shuffled(np.arange(5000), seed, epoch) for seed in range(3) for epoch in range(3)]
    correlations = np.corrcoef([np.arange(5000), *map(np.argsort, orders)])
    assert np.abs(correlations - np.eye(10)).max() < 0.06


@pytest.mark.parametrize("splits", [1, 2, 3, 13])
def test_a_client_has_every_nth_batch_and_keeps_its_examples(splits):
    whole = rows(Batches(numbered(200), 16, 5), 0)
    assert sorted(row for batch in whole for row in batch) == list(range(200))
    assert [len(batch) for batch in whole] == [16] * 12 + [8]
    for split in range(splits):
        client = Batches(numbered(200), 16, 5, splits, split)
        first, second = rows(client, 0), rows(client, len(client))
        assert first == whole[split::splits] and len(first) == len(client)
        assert first != second and sorted(np.concatenate(first)) == sorted(np.concatenate(second))


@pytest.mark.parametrize("chunk", [1, 100, 1 << 20])
def test_an_epoch_can_be_entered_at_any_step(chunk, monkeypatch):
    batches = Batches(numbered(200), 16, 0)
    epoch = rows(batches, 13)
    monkeypatch.setattr(module, "_CHUNK", chunk)
    assert all(rows(batches, 13 + done) == epoch[done:] for done in range(13))


def test_pixels_are_divided_as_in_float32():
    pixels = np.arange(256, dtype=np.uint8)[:, None]
    inputs = Examples(pixels, pixels[:, 0], 255.0).inputs(np.arange(256))
    assert inputs.tobytes() == np.array([value / 255 for value in range(256)], np.float32).tobytes()
