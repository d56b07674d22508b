import numpy as np

import tercet
from tercet.optim import Adam
from tests.backends import need


def test_steps_on_pytorchs_threads_give_the_same_bits_and_keep_its_mode():
    torch = need("torch")
    random = np.random.default_rng(0)
    start, gradient = (random.normal(size=300_001).astype(np.float32) for _ in range(2))
    start[::3], gradient[::3] = 1e-40, 0
    plain, tensor = start.copy(), torch.tensor(start)
    Adam([plain]).step([gradient])
    optimizer, threads = Adam([tensor]), tercet.get_num_threads()
    tercet.set_num_threads(3)
    try:
        flushes = torch.set_flush_denormal(True)
        optimizer.step([torch.from_numpy(gradient)])
        assert ((torch.tensor([1e-30]) * 1e-10).item() == 0) == flushes
    finally:
        torch.set_flush_denormal(False)
        tercet.set_num_threads(threads)
    assert tensor.numpy().tobytes() == plain.tobytes()
    assert np.all(plain[::3] > 0)
