"""Embeddings, normalisation within a sample, smooth activations, attention and recurrences, against PyTorch."""

import numpy as np
import pytest

import tercet
from tercet import Matrix, nn
from tercet.nn import functional
from tests.arrays import FLOATS, assert_close, assert_same_bits, normal
from tests.backends import need
from tests.nn.comparing import TOLERANCE, compare_calls, compare_layers, their

HERE = {"device": "numpy"}
each_dtype = pytest.mark.parametrize("dtype", FLOATS)
TOKENS = np.random.default_rng(0).integers(0, 7, (5, 13))


def both(name, *arguments, **options):
    return getattr(nn, name)(*arguments, **options, **HERE), their(name, *arguments, **options)


def here(*shapes):
    return [Matrix(normal(seed, shape), **HERE) for seed, shape in enumerate(shapes)]


@each_dtype
@pytest.mark.parametrize("padding", [None, 0, -2])
def test_an_embedding_agrees_with_pytorch(dtype, padding):
    compare_calls(*both("Embedding", 9, 19, padding), [TOKENS], dtype=dtype)


@pytest.mark.parametrize("tokens", [TOKENS, TOKENS.astype("uint8").T, np.array(3), TOKENS[:0], np.array([2, 2])])
@pytest.mark.parametrize("padding", [None, 2])
def test_a_sparse_gradient_has_the_rows_of_the_dense_one(tokens, padding):
    dense, sparse = (nn.Embedding(9, 4, padding, sparse=x, **HERE).initialize(0) for x in (False, True))
    for layer in (dense, sparse):
        assert layer(tokens).tolist() == layer.weight.numpy()[tokens].tolist()
        layer.backward(Matrix(normal(1, (*tokens.shape, 4)), **HERE))
    gradient = sparse.weight.grad
    assert isinstance(gradient, tercet.RowGradient)
    np.add.at(total := np.zeros((9, 4), "float32"), gradient.rows.numpy(), gradient.values.numpy())
    assert_same_bits(total, dense.weight.grad.numpy())
    used = set(tokens.ravel().tolist())
    assert set(gradient.rows.tolist()) == (used - {padding} or used)


@each_dtype
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LayerNorm", (131,)),
        ("LayerNorm", ((5, 131), 0.1, True, False)),
        ("LayerNorm", ((3, 5, 131),)),
        ("LayerNorm", (131, 1e-3, False)),
        ("RMSNorm", (131, 1e-6)),
        ("RMSNorm", ([5, 131], 0.5, False)),
    ],
)
def test_a_normalisation_agrees_with_pytorch(name, arguments, dtype):
    compare_layers(*both(name, *arguments), (3, 5, 131), "numpy", dtype)


@each_dtype
def test_the_default_eps_of_rms_norm_is_pytorchs(dtype):
    torch, x = need("torch"), np.full((1, 4), 1e-8 if dtype == "float64" else 2.0**-12)
    expected = torch.nn.functional.rms_norm(torch.tensor(x).to(getattr(torch, dtype)), [4]).double().numpy()
    assert_close(functional.rms_norm(Matrix(x, dtype, "numpy"), 4).numpy(), expected, rtol=TOLERANCE[dtype])


def test_float16_statistics_and_scores_do_not_overflow():
    x = Matrix([[300, -300], [-300, 300]], "float16", "numpy")
    assert functional.layer_norm(x, 2).tolist() == functional.rms_norm(x, 2).tolist() == [[1, -1], [-1, 1]]
    assert functional.scaled_dot_product_attention(x, x, x).tolist() == x.tolist()


@each_dtype
@pytest.mark.parametrize(("name", "arguments"), [("GELU", ()), ("GELU", ("tanh",)), ("SiLU", ())])
def test_an_activation_agrees_with_pytorch(name, arguments, dtype):
    compare_layers(getattr(nn, name)(*arguments), their(name, *arguments), (7, 131), "numpy", dtype)


@pytest.mark.parametrize("layer", [nn.GELU(), nn.GELU("tanh"), nn.SiLU()], ids=repr)
def test_an_activation_of_huge_values(layer):
    x = Matrix([-3e38, -1e4, 0, 1e4, 3e38], "float32", "numpy")
    assert layer(x).tolist() == [0, 0, *x.tolist()[2:]]
    assert layer.backward(Matrix.ones(5, **HERE)).tolist() == [0, 0, 0.5, 1, 1]


def hidden(seed, shape):
    """Never the first key, so that each query sees one."""
    return (np.random.default_rng(seed).random(shape) < 0.4) & (np.arange(shape[-1]) > 0)


@each_dtype
@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (None, {}),
        (None, {"is_causal": True, "scale": 0.3}),
        (~hidden(0, (3, 1, 5, 19)), {}),
        (normal(4, (5, 19)), {}),
        (np.arange(5)[:, None] != np.full(19, 2), {}),
    ],
)
def test_the_attention_function_agrees_with_pytorch(mask, options, dtype):
    arguments = [normal(0, (3, 2, 5, 6)), normal(1, (3, 1, 19, 6)), normal(2, (3, 1, 19, 7)), mask]
    theirs = need("torch").nn.functional.scaled_dot_product_attention
    compare_calls(functional.scaled_dot_product_attention, theirs, arguments, dtype=dtype, **options)


@each_dtype
@pytest.mark.parametrize(
    ("options", "shapes", "more"),
    [
        ({}, [(5, 2, 12), (7, 2, 12), (7, 2, 12)], []),
        ({"batch_first": True, "bias": False}, [(2, 5, 12)] * 3, [hidden(0, (2, 5)), False, hidden(1, (5, 5))]),
        ({"kdim": 4, "vdim": 9}, [(5, 2, 12), (7, 2, 4), (7, 2, 9)], [None, True, hidden(1, (6, 5, 7)), False]),
        ({"vdim": 9}, [(5, 12), (7, 12), (7, 9)], [normal(5, (7,)), True, normal(6, (3, 5, 7)), False]),
        ({"dropout": 0.5}, [(5, 12)] * 3, [None, True, ~np.tri(5, dtype=bool), True, True]),
    ],
)
def test_attention_agrees_with_pytorch(options, shapes, more, dtype):
    ours, theirs = both("MultiheadAttention", 12, 3, **options)
    arguments = [normal(seed, shape) for seed, shape in enumerate(shapes)] + more
    compare_calls(ours.eval(), theirs.eval(), arguments, dtype=dtype, tolerance=2 * TOLERANCE[dtype])


def test_is_causal_needs_no_mask():
    layer, (x,) = nn.MultiheadAttention(4, 2, **HERE), here((5, 2, 4))
    masked = layer(x, x, x, attn_mask=~np.tri(5, dtype=bool))
    for found, expected in zip(layer(x, x, x, is_causal=True), masked):
        assert_same_bits(found.numpy(), expected.numpy())


def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients():
    layer, (x,) = nn.MultiheadAttention(4, 2, batch_first=True, **HERE), here((1, 3, 4))
    y, weights = layer(x, x, x, np.array([[True, False, False]]), is_causal=True)
    assert y[0, 0].tolist() == [0] * 4 and weights[0, :2].tolist() == [[0, 0, 0], [0, 1, 0]]
    gradients = [*layer.backward((y + 1, weights + 1))[:3], *(p.grad for p in layer.parameters().values())]
    assert all(np.isfinite(g.numpy()).all() for g in gradients)


def test_attention_drops_weights_by_the_seed():
    layer, (x,) = nn.MultiheadAttention(4, 2, 0.75, **HERE), here((23, 2, 4))

    def weights():
        return layer(x, x, x, average_attn_weights=False)[1].numpy()

    layer.initialize(1)
    first, second = weights(), weights()
    layer.initialize(1)
    assert_same_bits(weights(), first)
    assert 0.7 < (first == 0).mean() < 0.8 and (first != second).any()
    layer.dropout = 0.0
    assert_same_bits(first, np.where(first == 0, 0, 4 * weights()))


@each_dtype
@pytest.mark.parametrize("name", ["GRU", "LSTM"])
@pytest.mark.parametrize(
    ("options", "shape", "state"),
    [
        ({}, (6, 3, 5), None),
        ({"num_layers": 3, "bidirectional": True, "batch_first": True, "dropout": 0.5}, (3, 4, 5), (6, 3, 19)),
        ({"num_layers": 2, "bias": False, "batch_first": True}, (4, 5), (2, 19)),
        ({"bidirectional": True}, (1, 5), None),
    ],
)
def test_a_recurrence_agrees_with_pytorch(name, options, shape, state, dtype):
    ours, theirs = both(name, 5, 19, **options)
    hx = state and (normal(1, state) if name == "GRU" else (normal(1, state), normal(2, state)))
    compare_calls(ours.eval(), theirs.eval(), [normal(0, shape), hx], dtype=dtype)


@each_dtype
@pytest.mark.parametrize(("name", "gates"), [("gru_cell", 3), ("lstm_cell", 4)])
@pytest.mark.parametrize("biases", [0, 2])
def test_a_cell_agrees_with_pytorch(name, gates, biases, dtype):
    hx = normal(1, (3, 7)) if gates == 3 else (normal(1, (3, 7)), normal(2, (3, 7)))
    shapes = [(7 * gates, 5), (7 * gates, 7), *[(7 * gates,)] * biases]
    arguments = [normal(0, (3, 5)), hx, *(normal(seed, shape) / 3 for seed, shape in enumerate(shapes, 3))]
    compare_calls(getattr(functional, name), getattr(need("torch"), name), arguments, dtype=dtype)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrence_drops_between_its_layers_only(kind):
    deep, top, (x,) = kind(4, 4, 2, dropout=1.0, **HERE), kind(4, 4, **HERE), here((3, 2, 4))
    top.load_state_dict({name: getattr(deep, name.replace("l0", "l1")) for name in top.state_dict()})
    assert_same_bits(deep(x)[0].numpy(), top(x * 0)[0].numpy())


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Embedding", (100, 60, 3), {}),
        ("LayerNorm", (5,), {}),
        ("RMSNorm", (5,), {}),
        ("MultiheadAttention", (60, 2), {}),
        ("MultiheadAttention", (60, 2), {"kdim": 150}),
        ("GRU", (3, 200), {}),
        ("LSTM", (3, 150), {"bidirectional": True}),
        ("Conv2d", (30, 600, 3), {"groups": 3}),
        ("ConvTranspose2d", (30, 600, 3), {"groups": 3}),
    ],
)
def test_weights_are_drawn_from_the_seed_as_pytorch_draws_them(name, arguments, options):
    need("torch").manual_seed(0)
    (ours, theirs), twin = both(name, *arguments, **options), both(name, *arguments, **options)[0]
    for parameter in ours.parameters().values():
        parameter[...] = 7
    ours.initialize(1), twin.initialize(1)
    for key, expected in theirs.state_dict().items():
        assert_same_bits(found := ours.state_dict()[key].numpy(), twin.state_dict()[key].numpy())
        quantiles = [np.quantile(x, [0.02, 0.25, 0.5, 0.75, 0.98]) for x in (found, expected.numpy())]
        assert_close(*quantiles, atol=0.15 * quantiles[1][-1])
    drawn = [x.numpy().ravel()[0] for x in ours.parameters().values() if x.min() < x.max()]
    assert len(set(drawn)) == len(drawn)


def attention(*shapes, **options):
    return nn.MultiheadAttention(4, 2, **HERE)(*here(*(shapes or [(3, 2, 4)] * 3)), **options)


def dot_product(*shapes, **options):
    return functional.scaled_dot_product_attention(*here(*(shapes or [(3, 4)] * 3)), **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Embedding(3, 2, 3), ValueError, "padding_idx: got 3"),
        (lambda: nn.Embedding(3, 2, max_norm=1), TypeError, "max_norm"),
        (lambda: nn.Embedding(3, 2, **HERE)(np.array([3])), IndexError, "got 3, expected values from 0 to 2"),
        (lambda: nn.Embedding(3, 2, **HERE)(np.array([-1])), IndexError, "got -1, expected values from 0 to 2"),
        (lambda: nn.Embedding(3, 2, **HERE)(np.array([1.0])), TypeError, "embedding: got .*float64"),
        (lambda: functional.embedding(TOKENS, *here((7,))), ValueError, r"weight: got shape \(7,\)"),
        (lambda: nn.LayerNorm(()), ValueError, "normalized_shape"),
        (lambda: nn.LayerNorm((3, 2), **HERE)(*here((2,))), ValueError, r"expected \(\.\.\., 3, 2\)"),
        (lambda: functional.rms_norm(*here((3, 2)), 2, *here((1,))), ValueError, r"weight: got shape \(1,\)"),
        (lambda: nn.RMSNorm(2, -1), ValueError, "eps: got -1"),
        (lambda: nn.GELU("fast"), ValueError, "approximate: got 'fast'"),
        (lambda: nn.SiLU(inplace=True), TypeError, "argument"),
        (lambda: nn.MultiheadAttention(5, 2), ValueError, "num_heads: got 2, expected a divisor"),
        (lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True), TypeError, "add_bias_kv"),
        (lambda: attention((3, 2, 4), (3, 1, 4), (3, 1, 4)), ValueError, r"expected \(L, N, 4\), \(S, N, 4\)"),
        (lambda: attention((3, 4), (3, 4), (2, 4)), ValueError, "query, key and value"),
        (lambda: attention((3, 4), (0, 4), (0, 4)), ValueError, "at least one key"),
        (lambda: attention(attn_mask=np.ones((2, 3, 3))), ValueError, r"expected \(3, 3\) or \(4, 3, 3\)"),
        (lambda: attention(attn_mask=np.ones((3, 3), int)), TypeError, "attn_mask: got dtype int64"),
        (lambda: attention(key_padding_mask=np.ones((3, 2), bool)), ValueError, r"key_padding_mask: .* \(2, 3\)"),
        (lambda: dot_product(dropout_p=0.1), ValueError, "dropout_p: got 0.1, expected 0"),
        (lambda: dot_product((2, 3, 4), (3, 3, 4), (3, 4)), ValueError, "leading axes that broadcast"),
        (lambda: dot_product(attn_mask=np.ones((2, 3, 3), bool)), ValueError, "attn_mask: .* does not broadcast"),
        (lambda: nn.LSTM(2, 3, proj_size=1), TypeError, "proj_size"),
        (lambda: nn.GRU(2, 3, dropout=2), ValueError, "dropout: got 2"),
        (lambda: nn.GRU(2, 3, **HERE)(*here((4, 1, 3))), ValueError, r"expected \(steps, batch, 2\)"),
        (lambda: nn.GRU(2, 3, batch_first=True, **HERE)(*here((4, 0, 2))), ValueError, "at least one step"),
        (lambda: nn.GRU(2, 3, **HERE)(*here((4, 5, 2), (5, 3))), ValueError, r"hx: .* expected \(1, 5, 3\)"),
        (lambda: nn.LSTM(2, 3, **HERE)(*here((4, 2), (1, 3))), TypeError, r"hx: got Matrix, expected the pair"),
        (lambda: functional.gru_cell(*here((2,), (3,), (8, 2), (9, 3))), ValueError, r"\(3 \* hidden_size, 2\)"),
        (lambda: functional.gru_cell(*here((2,), (3,), (9, 2), (9, 3), (1,))), ValueError, "bias_ih: got shape"),
    ],
)
def test_bad_arguments_and_input_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
