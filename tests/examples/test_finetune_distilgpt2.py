"""The example's comparison, on a tiny random GPT-2. It is skipped without transformers."""

import sys
from functools import partial
from importlib import import_module

import pytest

torch = pytest.importorskip("torch")
example = import_module("examples.finetune_distilgpt2")


@pytest.fixture(scope="module")
def job():
    with pytest.MonkeyPatch.context() as patch:
        # The checkout is on the path, and transformers would take its `kernels` folder for the package of that name.
        patch.setitem(sys.modules, "kernels", None)
        yield tiny_job(pytest.importorskip("transformers"))


def tiny_job(transformers):
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    return model, example.cut(list(example.TEXT.encode()), steps=6, batch_size=2, length=16), 1e-2


def test_all_four_curves_fall_and_those_in_float32_agree(job, capsys):
    assert example.compare(*job, ["float32", "bfloat16"])
    first, *_, last = ([float(x) for x in line.split()[1:]] for line in capsys.readouterr().out.splitlines()[1:-1])
    assert [end < start - 0.3 for start, end in zip(first, last)] == [True] * 4


def test_an_optimizer_that_computes_something_else_is_noticed(job, monkeypatch):
    monkeypatch.setitem(example.OPTIMIZERS, "Tercet", partial(example.AdamW, betas=(0.5, 0.999)))
    assert not example.compare(*job, ["float32"])
