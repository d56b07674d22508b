import tercet
from benchmarks import models
from benchmarks.harness import TERCET, Bench
from benchmarks.suites import checkpoint
from tests.backends import need


def test_the_checkpoint_benchmark_runs_on_a_tiny_model():
    need("safetensors")
    bench = Bench(tercet.get_device("numpy"), rounds=1, burst=0, pause=0)
    for verb in ("save", "load"):
        ours, theirs, memory, _ = checkpoint.measure(bench, models.MLP, verb)
        assert (ours.subject, theirs.subject, memory.met) == (TERCET, checkpoint.LIBRARY, True)
        assert theirs.ratio > 0
    assert round(models.count(models.GPT2) / models.count(checkpoint.TENTH), 1) == 10
