"""Cases with row gradients, each of which is compared with one process that is given the rows of all ranks."""

from unittest.mock import patch

import numpy as np
import pytest

import tercet
from tercet import Matrix, RowGradient
from tercet.optim import SGD, AdamW
from tests.arrays import assert_close, assert_same_bits, normal

#: The tables lie between dense parameters, in one bucket.
SHAPES = {"first": (21,), "table": (300, 7), "middle": (5, 3), "biases": (300,), "last": (40,)}
TABLES = ("table", "biases")


def _gradients(step, rank, kind="r"):
    """The tables get rows, "0" rows, "d" a dense gradient, or "-" none."""
    found = {name: normal((step, rank), shape) for name, shape in SHAPES.items()}
    for name in TABLES if kind != "d" else ():
        rows = np.random.default_rng((step, rank)).integers(-40, 40, 0 if kind == "0" else 25 + 9 * rank)
        values = normal((step, rank, 1), (len(rows), *SHAPES[name][1:]))
        found[name] = None if kind == "-" else RowGradient(rows, values)
    return found


def _mean(name, ranks, samples):
    total, named = np.zeros(SHAPES[name]), np.zeros(SHAPES[name][0], bool)
    for gradients, count in zip(ranks, samples):
        if count and (g := gradients[name]) is not None:
            rows, values = (g.rows, g.values) if isinstance(g, RowGradient) else (np.arange(len(g)), g)
            np.add.at(total, rows, values.astype(np.float64) * count / sum(samples))
            named[rows] = True
    is_absent = all(gradients[name] is None or not count for gradients, count in zip(ranks, samples))
    return None if is_absent else RowGradient(np.flatnonzero(named), total[named])


def _placed(job, gradient, scale):
    if isinstance(gradient, RowGradient):
        return RowGradient(gradient.rows, _placed(job, gradient.values, scale))
    return None if gradient is None else Matrix(gradient * scale, device=job.device)


def _compare(job, steps, scale=1, **options):
    """Each step has a kind of gradient and a count of samples for the first rank, and then for the others."""
    starts = {name: normal(0, shape) for name, shape in SHAPES.items()}
    params = {name: Matrix(start, device=job.device) for name, start in starts.items()}
    alone = {name: start.astype(np.float64) for name, start in starts.items()}
    options |= {"lr": 0.05, "eps": 0.01, "weight_decay": 0.1}
    opt, twin = AdamW(params, communicator=job.world, **options), AdamW(alone, **options)
    for step, (kinds, counts) in enumerate(steps):
        ranks = [_gradients(step, rank, kinds[rank > 0]) for rank in range(job.size)]
        samples = [counts[rank > 0] * (rank + 1) for rank in range(job.size)]
        own = {name: _placed(job, g, scale) for name, g in ranks[job.rank].items()}
        result = opt.step(own, samples=samples[job.rank], grad_scale=scale)
        expected = twin.step({name: _mean(name, ranks, samples) for name in SHAPES})
        assert_close(result.grad_norm or 0, expected.grad_norm or 0, rtol=1e-6)
        for name, p in params.items():
            assert_close(p.numpy(), alone[name], atol=1e-5)
    job.assert_same_on_all([p.numpy() for p in params.values()])
    return params["table"].numpy(), starts["table"]


def case_only_the_union_of_the_rows_changes(job):
    kinds = ["rr", "r-", "-r", "0r", "00", "--", "0-", "rr"]
    table, start = _compare(job, [*((kind, (3, 5)) for kind in kinds), ("rr", (0, 2)), ("dr", (0, 2)), ("rd", (2, 0))])
    assert_same_bits(table[40:-40], start[40:-40])


def case_rows_are_unscaled_and_clipped(job):
    _compare(job, [("rr", (3, 5)), ("-r", (1, 1)), ("rr", (7, 1))], scale=64, max_grad_norm=1.0)


def case_a_dense_gradient_on_one_rank_names_every_row(job):
    _compare(job, [(kind, (3, 5)) for kind in ("rr", "dr", "rd", "rr", "dd", "0d", "rr")])


def case_a_row_that_is_not_finite_skips_the_step_on_all(job):
    p = Matrix(np.zeros((9, 2), "float32"), device=job.device)
    opt = SGD([p], skip_nonfinite=True, communicator=job.world)
    values = Matrix(np.full((1, 2), np.inf if job.is_last else 1, "float32"), device=job.device)
    assert opt.step([RowGradient([job.rank], values)]).skipped
    assert not p.numpy().any()


def case_a_table_is_not_sent(job):
    opt, ranks = (
        SGD({name: normal(0, shape) for name, shape in SHAPES.items()}, communicator=job.world),
        job.world._ranks,
    )
    with patch.object(ranks, "all_reduce", wraps=ranks.all_reduce) as all_reduce:
        opt.step(_gradients(0, job.rank))
    assert 0 < sum(call.args[0].layout.size for call in all_reduce.call_args_list) < 300


def case_sharded_state_refuses_rows_on_every_rank(job):
    params = {name: normal(0, shape) for name, shape in SHAPES.items()}
    opt = SGD(params, communicator=job.world, shard_state=True)
    with pytest.raises(ValueError, match="'table': got a RowGradient with shard_state=True, expected a dense"):
        opt.step(_gradients(0, job.rank, "r" if job.is_last else "-"))
    for name, p in params.items():
        assert_same_bits(p, normal(0, SHAPES[name]))
    opt.step(_gradients(0, job.rank, "d"))
    assert opt.steps == 1


def case_a_live_tape_keeps_the_weights_that_it_saw(job, shard):
    """Sharding spreads a value that was written on one rank, even in a parameter that has no gradient."""
    p, q = (Matrix(normal(seed, 600), device=job.device) for seed in (0, 1))
    opt, ones = SGD([p, q], 1.0, communicator=job.world, shard_state=shard), Matrix.full(600, 1.0, device=job.device)
    opt.step([None, None])
    q += job.rank
    expected = (p * q).numpy()
    _, pull_back = tercet.vjp(lambda x: x * p * q, ones.copy())
    opt.step([ones, None])
    assert_same_bits(pull_back(ones)[0].numpy(), expected)
