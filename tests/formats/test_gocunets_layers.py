import io
import json

import numpy as np
import pytest

import tercet
from tercet import nn
from tests.formats.samples import GOCUNETS, saved
from tests.formats.test_gocunets import entry, layers

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.standard_normal((2, 2, 4, 5), np.float32)


def cnn(layout, seed):
    convolution = nn.Conv2d(2, 3, 2, layout=layout, device="numpy")
    return nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), nn.Linear(36, 2, device="numpy")).initialize(seed)


def output(model):
    return model(IMAGES if model[0].layout == "NCHW" else IMAGES.transpose(0, 2, 3, 1)).numpy()


def test_the_example_loads_into_a_dense_layer_and_is_written_back(tmp_path):
    model = nn.Linear(2, 1, device="numpy")
    metadata = tercet.load(io.BytesIO(GOCUNETS.encode()), model)
    assert model(np.array([[10, 100]], "f4")).item() == 210.5
    tercet.save(tmp_path / "model.json", model, metadata=metadata)
    assert json.loads((tmp_path / "model.json").read_text()) == json.loads(GOCUNETS)


@pytest.mark.parametrize("source", ["NCHW", "NHWC"])
@pytest.mark.parametrize("target", ["NCHW", "NHWC"])
def test_a_file_gives_the_same_outputs_in_either_layout(source, target):
    reference, model = cnn("NCHW", 1), cnn(target, 2)
    entries = []
    for layer, shape in ((reference[0], (3, 2, 2, 2)), (reference[3], (2, 3, 3, 4))):
        arrays = layer.weight.numpy().reshape(shape), layer.bias.numpy().reshape(1, -1, 1, 1)
        weight, bias = (entry(x if source == "NCHW" else x.transpose(0, 2, 3, 1), source) for x in arrays)
        entries += [{"layer": "CNN", "weight": weight, "bias": bias}, {"layer": "ACTIVATION"}]
    tercet.load(layers(*entries), model)
    np.testing.assert_allclose(output(model), output(reference), atol=1e-5)


@pytest.mark.parametrize("source", ["NCHW", "NHWC"])
@pytest.mark.parametrize("target", ["NCHW", "NHWC"])
def test_a_saved_model_gives_the_same_outputs(source, target):
    model, other = cnn(source, 1), cnn(target, 2)
    data = saved(model, format="gocunets")
    assert [(x["layer"], x["weight"]["format"]) for x in json.loads(data)["Layers"]] == [("CNN", source)] * 2
    tercet.load(io.BytesIO(data), other)
    np.testing.assert_allclose(output(other), output(model), atol=1e-5)


@pytest.mark.parametrize(("source", "target"), [("NCHW", "NHWC"), ("NHWC", "NCHW")])
def test_a_dense_weight_that_hides_its_order_suits_only_its_own_layout(source, target):
    model, same, other = cnn(source, 1), cnn(source, 2), cnn(target, 2)
    document = json.loads(saved(model, format="gocunets"))
    document["Layers"][1]["weight"]["dims"] = [2, 36, 1, 1] if source == "NCHW" else [2, 1, 1, 36]
    tercet.load(layers(*document["Layers"]), same)
    np.testing.assert_array_equal(output(same), output(model))
    with pytest.raises(ValueError, match=f"'3.weight' is {source} .* flattened, and the model is {target}"):
        tercet.load(layers(*document["Layers"]), other)


@pytest.mark.filterwarnings("ignore:gocunets files hold no running statistics")
def test_a_normalisation_of_the_flattened_image_suits_only_its_own_layout():
    first, second = (nn.Sequential(*list(cnn(x, 1))[:3], nn.BatchNorm(36, device="numpy")) for x in ("NCHW", "NHWC"))
    with pytest.raises(ValueError, match=r"'3\.weight' is NCHW .* flattened"):
        tercet.load(io.BytesIO(saved(first, format="gocunets")), second)


def test_batch_normalisation_warns_of_its_statistics_both_ways():
    model, other = (nn.Sequential(nn.BatchNorm(2, device="numpy")) for _ in range(2))
    model[0].weight[...], model[0].running_mean[...], other[0].running_mean[...] = 3, 4, 5
    with pytest.warns(UserWarning, match="running statistics .* not saved"):
        data = saved(model, format="gocunets")
    with pytest.warns(UserWarning, match="running statistics .* keeps its own") as caught:
        tercet.load(io.BytesIO(data), other)
    assert json.loads(data)["Layers"][0]["layer"] == "BATCH" and caught[0].filename == __file__
    assert (other[0].weight.tolist(), other[0].running_mean.tolist()) == ([3, 3], [5, 5])


@pytest.mark.parametrize("kind", ["CNNTRANSPOSE", "BATCH", "ACTIVATION"])
def test_another_kind_is_refused_even_when_names_and_shapes_agree(kind):
    model = nn.Sequential(nn.Conv2d(1, 1, 2, bias=False, device="numpy"))
    before = model[0].weight.tolist()
    with pytest.raises(ValueError, match=f"a {kind} layer where the model has '0.weight', expected CNN"):
        tercet.load(layers({"layer": kind, "weight": entry(np.ones((1, 1, 2, 2), "f4"))}), model)
    assert model[0].weight.tolist() == before


def test_a_users_layer_with_two_vectors_is_no_batch_normalisation():
    model = nn.Layer()
    model.weight, model.bias = (tercet.Parameter.ones(2, device="numpy") for _ in range(2))
    assert json.loads(saved(model, format="gocunets"))["Layers"][0]["layer"] == "ACTIVATION"
    model.gain = tercet.Parameter.ones(2, device="numpy")
    with pytest.raises(ValueError, match=r"^the stream: .*no place for 'gain'"):
        saved(model, format="gocunets")


def decoder(layout, seed):
    transposed = nn.ConvTranspose2d(2, 3, (2, 3), 2, layout=layout, device="numpy")
    pool, dense = nn.AdaptiveAvgPool2d(2, layout=layout), nn.Linear(12, 2, device="numpy")
    return nn.Sequential(transposed, pool, nn.Flatten(), dense).initialize(seed)


@pytest.mark.parametrize("source", ["NCHW", "NHWC"])
@pytest.mark.parametrize("target", ["NCHW", "NHWC"])
def test_a_transposed_convolution_is_saved_and_loaded_in_either_layout(source, target):
    model, other = decoder(source, 1), decoder(target, 2)
    first, second = json.loads(saved(model, format="gocunets"))["Layers"]
    weight = model[0].weight.numpy()
    expected = entry(weight if source == "NCHW" else weight.transpose(0, 2, 3, 1), source)
    assert (first["layer"], first["weight"]["dims"], second["layer"]) == ("CNNTRANSPOSE", list(expected["dims"]), "CNN")
    tercet.load(layers(first | {"weight": expected}, second), other)
    np.testing.assert_allclose(output(other), output(model), atol=1e-5)
    with pytest.raises(ValueError, match=r"a CNN layer where the model has '0\.weight', expected CNNTRANSPOSE"):
        tercet.load(layers(first | {"layer": "CNN"}, second), other)


def test_resizing_alone_tells_the_layout():
    model = nn.Sequential(nn.Upsample(2, layout="NHWC"), nn.Flatten(), nn.Linear(8, 2, device="numpy"))
    assert json.loads(saved(model, format="gocunets"))["Layers"][0]["weight"]["format"] == "NHWC"


def test_embeddings_normalisations_and_groups_come_back_and_gates_are_refused():
    def model(seed):
        convolution = nn.Conv2d(4, 6, 2, groups=2, layout="NHWC", device="numpy")
        norms = nn.LayerNorm((2, 3, 6), device="numpy"), nn.LayerNorm(6, device="numpy"), nn.RMSNorm(6, device="numpy")
        whole = nn.Sequential(nn.Embedding(5, 4, device="numpy"), convolution, *norms)
        for number, parameter in enumerate(whole.parameters().values()):
            parameter[...] = tercet.Matrix.normal(parameter.shape, seed=seed + number, device="numpy")
        return whole

    tercet.load(io.BytesIO(saved(first := model(0), format="gocunets")), second := model(50))
    assert all(x.tolist() == first.parameters()[name].tolist() for name, x in second.parameters().items())
    with pytest.raises(ValueError, match="no place for 'weight_ih_l0'"):
        saved(nn.GRU(2, 2, device="numpy"), format="gocunets")
