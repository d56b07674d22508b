"""What `save` and `load` take as a model, metadata and file, and what they refuse."""

import gzip
import io
import math
import os
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.formats.weights import tensor
from tercet.optim import SGD, Adam, LossScaler
from tests.arrays import normal, window
from tests.backends import need, on
from tests.formats.runs import METADATA, Run
from tests.formats.samples import Trickle, any_bits, assert_same_weights, read, saved
from tests.processes import run_python

VIEWS = [lambda x: x, lambda x: x.T, lambda x: x[1:, ::-2], lambda x: x[2, 3, ...], lambda x: x[:, 1]]


@on("numpy", "pocl", "cuda")
@pytest.mark.parametrize("select", VIEWS)
def test_a_view_is_saved_and_loaded_by_index(device, select, monkeypatch):
    monkeypatch.setattr(tensor, "PIECE", 4)
    source, target = any_bits(0, (5, 6), "float32"), any_bits(1, (5, 6), "float32")
    data = saved({"w": window(Matrix(source, device=device), select)})
    assert_same_weights(read(data), {"w": select(source)})
    base = Matrix(target, device=device)
    tercet.load(io.BytesIO(data), {"w": window(base, select)})
    select(target)[...] = select(source)
    assert base.numpy().tobytes() == target.tobytes()


@on("pocl")
@pytest.mark.parametrize("dtype", ["complex64", "int16"])
def test_pyopencl_arrays_load_in_place_in_dtypes_that_matrix_lacks(device, dtype):
    upload = need("pyopencl.array").to_device
    values = any_bits(0, (3, 4), dtype)
    target = upload(device.queue, np.zeros_like(values))
    tercet.load(io.BytesIO(saved([upload(device.queue, values).T])), [target.T])
    assert target.get().tobytes() == values.tobytes()


def test_lists_and_pairs_are_named_as_optimizers_name_them():
    a, b = normal(0, 2), normal(1, 3)
    assert_same_weights(read(saved(iter([a, b]))), {"0": a, "1": b})
    assert_same_weights(read(saved([("z", a), ("a", b)])), {"z": a, "a": b})


def test_weights_may_have_the_names_that_state_would_get():
    params = {name: normal(n, 3) for n, name in enumerate(["p", "optimizer/state/p/exp_avg", "$tensor", "", "é\n"])}
    params["_optimizer/state/p/exp_avg"] = normal(9, 3)
    old = Adam(params)
    old.step({name: normal(20 + n, 3) for n, name in enumerate(params)})
    twin = {name: np.zeros(3, "f4") for name in params}
    tercet.load(io.BytesIO(data := saved(params, old)), twin, new := Adam(twin))
    assert_same_weights(twin, params)
    assert_same_weights(read(data), params)
    assert saved(twin, new) == data


def torch_model(seed):
    torch = need("torch")
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 5))
    model[2].weight = model[0].weight
    model(torch.arange(5))
    return model.bfloat16()


def test_a_torch_module_with_tied_weights_and_buffers_loads_in_place():
    torch, old, new = need("torch"), torch_model(0), torch_model(1)
    stale = new(torch.arange(5)).sum()
    tercet.load(io.BytesIO(saved(old)), new)
    torch.testing.assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0)
    assert new[2].weight is new[0].weight
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_tied_weights_load_from_a_file_that_has_one_of_their_names(tmp_path):
    old, new = torch_model(0), torch_model(1)
    need("safetensors.torch").save_model(old, tmp_path / "model.safetensors")
    assert len(tercet.read_weights(tmp_path / "model.safetensors")) == len(old.state_dict()) - 1
    tercet.load(tmp_path / "model.safetensors", new)
    assert saved(new) == saved(old)


def test_weights_that_differ_are_not_loaded_into_one_array():
    tied = np.zeros(3, "f4")
    with pytest.raises(ValueError, match="'a' and 'b' differ in the file"):
        tercet.load(io.BytesIO(saved({"a": normal(0, 3), "b": normal(1, 3)})), {"a": tied, "b": tied[:]})
    assert not tied.any()


def test_a_torch_optimizer_is_refused_with_what_to_do():
    optimizer = need("torch").optim.SGD((model := torch_model(0)).parameters())
    for call in (tercet.save, tercet.load):
        with pytest.raises(TypeError, match=r"optimizer: got SGD.*torch\.save"):
            call(io.BytesIO(), model, optimizer)


def test_one_error_lists_every_name_that_does_not_fit(tmp_path):
    names = ["fits", "extra", "shape", "dtype"]
    tercet.save(path := tmp_path / "w", {name: normal(0, 3) for name in names})
    model = {"fits": np.zeros(3, "f4"), "gone": np.zeros(3), "shape": np.zeros((3, 1), "f4"), "dtype": np.zeros(3)}
    with pytest.raises(ValueError) as error:
        tercet.load(path, model)
    assert str(error.value) == (
        f"{path}: it does not fit the model; missing: 'gone'; unexpected: 'extra'; mismatched: "
        f"'shape' (got float32 (3,), expected float32 (3, 1)), 'dtype' (got float32 (3,), expected float64 (3,))"
    )
    assert not model["fits"].any()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda run: saved(run.params), "no optimizer state"),
        (lambda run: saved(run.params, SGD(run.params)), "the state of 'SGD'"),
        (lambda run: saved(run.params, Adam(list(run.params.values()))), "missing: 'fc.weight'"),
        (lambda run: saved(run.params | {"scale": np.zeros(2)}, run.optimizer), "mismatched: 'scale'"),
        (lambda run: saved(run.params, run.optimizer)[:-1] + b"?", "checksum"),
        (lambda run: saved(run.params, run.optimizer)[:-1], "truncated"),
    ],
)
@pytest.mark.parametrize("stream", [io.BytesIO, Trickle])
def test_a_refused_load_changes_neither_the_model_nor_the_optimizer(spoil, cause, stream):
    run = Run("float32", blank=True)
    before = saved(run.params, run.optimizer)
    with pytest.raises(ValueError, match=f"^the stream: .*{cause}"):
        run.load(stream(spoil(Run("float32").train(1))))
    assert saved(run.params, run.optimizer) == before


def test_arrays_that_a_load_could_not_change_are_refused():
    data, first = saved([normal(0, 3), normal(1, 3)]), np.zeros(3, "f4")
    with pytest.raises(ValueError, match=r"model\['1'\]: got a read-only array"):
        tercet.load(io.BytesIO(data), [first, np.broadcast_to(np.float32(0), 3)])
    with pytest.raises(TypeError, match="a new copy of '1' each time"):
        tercet.load(io.BytesIO(data), SimpleNamespace(state_dict=lambda: {"0": first, "1": first.copy()}))
    assert not first.any()


def test_ctrl_c_waits_until_the_load_is_complete(monkeypatch):
    copy_into, run, expected = tensor.Tensor.copy_into, Run("float32", blank=True), Run("float32").train(1)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        copy_into(*arguments)

    monkeypatch.setattr(tensor.Tensor, "copy_into", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run.load(io.BytesIO(saved(expected.params, expected.optimizer, metadata=METADATA)))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert run.digest() == expected.digest()


def test_metadata_keeps_what_json_cannot():
    metadata = {"nan": math.nan, "low": -math.inf, "zero": -0.0, "big": 2**80, "$float": "nan", "$$": {"$tensor": "w"}}
    assert repr(tercet.load(io.BytesIO(saved({"w": normal(0, 1)}, metadata=metadata)))) == repr(metadata)


def test_scalars_and_tuples_in_metadata_become_plain_data():
    metadata = {"a": (np.float32(0.5), np.int64(3), np.True_), "loss": Matrix(2.5, device="numpy")}
    loaded = tercet.load(io.BytesIO(saved([normal(0, 1)], metadata=metadata)))
    assert repr(loaded) == "{'a': [0.5, 3, True], 'loss': 2.5}"


def looped():
    (items := []).append(items)
    return items


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"model": None}, TypeError, "neither a model nor an optimizer"),
        ({"model": {}}, ValueError, "model: got no arrays"),
        ({"model": np.zeros((2, 2))}, TypeError, "model: got ndarray"),
        ({"model": {1: np.zeros(2)}}, TypeError, "model: got the name"),
        ({"model": [("a", np.zeros(2))] * 2}, ValueError, "the name 'a' twice"),
        ({"model": {"w": [1.0]}}, TypeError, r"model\['w'\]: got list"),
        ({"model": {"w": np.array([None])}}, TypeError, r"model\['w'\]: got dtype object"),
        ({"model": {"__metadata__": np.zeros(2)}}, ValueError, "reserves the name"),
        ({"model": {"\udc80": np.zeros(2)}}, ValueError, "valid Unicode"),
        ({"model": {"w": np.zeros((1,) * 32, complex)}}, ValueError, "the shape of 'w': got 33 axes"),
        ({"optimizer": LossScaler()}, TypeError, "optimizer: got LossScaler"),
        ({"metadata": [1]}, TypeError, "metadata: got list"),
        ({"metadata": {"a": [np.zeros(2)]}}, TypeError, r"metadata\['a'\]\[0\]: got ndarray"),
        ({"metadata": {"a": {1: 2}}}, TypeError, r"metadata\['a'\]: got the key 1"),
        ({"metadata": {"a": looped()}}, ValueError, "contains itself"),
        ({"format": "pickle"}, ValueError, "format: got 'pickle'"),
        ({"file": io.StringIO()}, TypeError, "got a text stream"),
        ({"file": 1}, TypeError, "file: got int"),
    ],
)
def test_a_refused_save_names_the_argument_and_writes_nothing(arguments, kind, message, tmp_path):
    with pytest.raises(kind, match=message):
        tercet.save(**{"file": tmp_path / "w", "model": [np.zeros(2)]} | arguments)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("format", ["safetensors", "npz", "gocunets"])
def test_streams_with_short_reads_and_writes_carry_tiny_tensors_whole(format):
    weights = {"0.weight": any_bits(0, (1, 3, 1, 1), "int8"), "0.bias": any_bits(1, (1, 1, 1, 1), "uint8")}
    tercet.save(out := Trickle(most=3), weights, format=format)
    assert_same_weights(tercet.read_weights(Trickle(out.inner.getvalue(), most=1)), weights)


def test_a_stream_is_used_from_where_it_stands(tmp_path):
    weights = {"w": normal(0, 5)}
    (path := tmp_path / "log").write_bytes(b"before")
    with open(path, "ab") as stream:
        tercet.save(stream, weights)
    with open(path, "rb") as stream:
        stream.read(6)
        assert_same_weights(tercet.read_weights(stream), weights)
        assert not stream.closed


def test_a_path_and_a_gzip_stream_get_the_same_bytes(tmp_path):
    run = Run("float16-master").train(1).save(tmp_path / "run")
    with gzip.open(tmp_path / "run.gz", "wb") as stream:
        run.save(stream)
    assert gzip.decompress((tmp_path / "run.gz").read_bytes()) == (tmp_path / "run").read_bytes()
    with gzip.open(tmp_path / "run.gz") as stream:
        assert Run("float16-master", blank=True).load(stream).digest() == run.digest()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    source, target = [normal(0, 50_000)], [np.zeros(50_000, "f4")]
    reader = threading.Thread(target=tercet.load, args=(pipe, target), daemon=True)
    reader.start()
    tercet.save(pipe, source)
    reader.join(60)
    assert pipe.is_fifo() and target[0].tobytes() == source[0].tobytes()


def test_a_stream_that_takes_nothing_is_an_error():
    with pytest.raises(OSError, match="takes no more"):
        tercet.save(Trickle(most=0), [normal(0, 5)])


def test_weights_that_change_during_a_save_to_a_stream_are_reported():
    weight = np.zeros(3)
    with pytest.raises(ValueError, match="'w' changed during the save"):
        tercet.save(SimpleNamespace(write=lambda _: weight.fill(1)), {"w": weight})


def test_files_cost_nothing_at_import_and_need_no_compiler():
    script = """
        import io, sys, numpy as np
        before = set(sys.modules)
        import tercet
        assert not {"json", "zipfile", "ml_dtypes", "tercet.formats.weights.files"} & (sys.modules.keys() - before)
        tercet.save(stream := io.BytesIO(), [np.ones(2)])
        tercet.load(io.BytesIO(stream.getvalue()), [target := np.zeros(2)])
        print(target, "ml_dtypes" in sys.modules)
    """
    assert run_python(script, CC="no-such-compiler") == "[1. 1.] False"
