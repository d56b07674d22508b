"""Cases about the numbers that a step gives."""

import math
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np

import tercet
from tercet import Matrix, optim
from tercet.optim import SGD, Adam, LossScaler, schedules
from tercet.optim.distributed import parallel, shards
from tercet.train.mpi import collectives
from tests.arrays import assert_close, assert_same_bits, normal, window
from tests.mpi.tensors import SHAPES, Twins, coarse, fine, got, mean, narrowed, on_device, put, samples_of
from tests.optim.formulas import FORMULAS, follow, sgd
from tests.optim.test_own_optimizer import AdaBelief, adabelief

RULES = {
    "Adam": {"betas": (0.75, 0.875), "amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"betas": (0.75, 0.875), "weight_decay": 0.1, "decoupled_weight_decay": True},
    "SGD": {"momentum": 0.5, "nesterov": True, "l1_penalty": 0.01},
    "RMSprop": {"alpha": 0.75, "centered": True, "momentum": 0.5},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True},
    "Lion": {"betas": (0.75, 0.875)},
    "AdaBelief": {"betas": (0.75, 0.875)},
}
UNEVEN = [[3, 1000, 0, 7], [1, 0, 12, 5], [6, 11, 2, 0]]


def _against_formula(job, shard, kind, formula, dtype, tolerance, counts=UNEVEN, **options):
    params, means = put(job.device, fine((job.rank,), dtype=dtype)), []
    opt = kind(params, lr=0.1, communicator=job.world, shard_state=shard, **options)
    for step, samples in enumerate(counts):
        ranks = [fine((step, rank, 9), dtype=dtype) for rank in range(job.size)]
        own = put(job.device, ranks[job.rank])
        opt.step(own, samples=samples and samples[job.rank])
        means.append(mean(ranks, (samples or [1] * 4)[: job.size]))
        for name, gradient in got(own).items():
            assert_same_bits(gradient, ranks[job.rank][name])
    for name, start in fine((0,), dtype=dtype).items():
        expected = follow(formula, start, [step[name] for step in means], 0.1, **options)
        assert_close(params[name].numpy(), expected, atol=tolerance)
    job.assert_same_on_all(got(params).values())


def case_every_optimizer_follows_its_formula(job, shard):
    for name, options in RULES.items():
        kind, formula = getattr(optim, name, AdaBelief), FORMULAS.get(name, adabelief)
        # A sum in float32 would be off by 1e-8.
        _against_formula(job, shard, kind, formula, "float64", 1e-12, **options)


def case_float32_follows_the_formula(job, shard):
    _against_formula(job, shard, SGD, sgd, "float32", 1e-6, momentum=0.5)


def case_ranks_without_samples_weigh_the_same(job, shard):
    _against_formula(job, shard, SGD, sgd, "float32", 1e-6, [None] * 3, momentum=0.5)


def case_rank_0_gives_the_first_weights(job, shard):
    twins = Twins(job, shard, Adam, on_device(job.device))
    twins.check()
    twins.run(3)


def case_gradients_of_no_samples_are_ignored(job, shard):
    p = Matrix(np.zeros(600, "float32"), device=job.device)
    opt = SGD([p], lr=0.5, momentum=0.5, communicator=job.world, shard_state=shard)
    gradient = Matrix(np.full(600, 3 if job.is_last else np.nan, "float32"), device=job.device)
    opt.step([gradient], samples=7 * job.is_last)
    assert_close(p.numpy(), -1.5)


def case_missing_gradients(job, shard):
    twins = Twins(job, shard, Adam, on_device(job.device))
    last, everyone = {job.size - 1}, set(range(job.size))
    nowhere = dict.fromkeys(SHAPES, everyone)
    for absent in [{}, {"wide": {0}, "row": last}, {"wide": everyone}, {"row": everyone - last}, nowhere, {}, {}]:
        ranks = [coarse((twins.taken, rank)) for rank in range(job.size)]
        for name, lacking in absent.items():
            for rank in lacking:
                ranks[rank][name] = None
        twins.step(ranks)
    twins.check()
    counts = {name: state["step"] for name, state in twins.opt.state_dict()["state"].items()}
    assert counts["wide"] < counts["cube"] == 6


def _strided(array):
    base = np.full((*array.shape, 2), np.nan, array.dtype)
    base[..., 1] = array
    return base[..., 1]


def case_numpy_gradients_that_change(job, shard):
    twins, kept = Twins(job, shard, Adam, fine), []
    changes = [
        *[np.copy] * 3,
        *[lambda x: x.astype("float16")] * 2,
        *[lambda x: x.astype("bfloat16")] * 2,
        *[lambda x: x.copy(order="F")] * 2,
        lambda x: x.astype("float64")[()],
        *[_strided] * 2,
        lambda x: np.flip(np.flip(x).copy()),
        np.copy,
    ]
    for step in range(len(changes)):
        # The ranks change at different steps.
        ranks = [
            {name: changes[step - rank](x) for name, x in coarse((step, rank)).items()} for rank in range(job.size)
        ]
        twins.step(ranks)
        # So that the next ones lie elsewhere, and a stale pointer reads old values.
        kept.append(ranks)
    twins.check()


def case_the_same_gradients_with_other_samples(job, shard):
    twins, ranks = Twins(job, shard, Adam, fine), [coarse((rank,)) for rank in range(job.size)]
    for _ in range(5):
        twins.step(ranks)
    twins.check()


def case_strided_parameters(job, shard):
    bases = []

    def make(seed):
        bases.append(base := put(job.device, fine(seed, {"t": (31, 45), "s": (20, 60), "r": (700,), "o": (300,)})))
        picks = {"t": lambda x: x.T, "s": lambda x: x[:, ::2], "r": lambda x: x[::-1], "o": lambda x: x[1:]}
        return {name: window(base[name], pick) for name, pick in picks.items()}

    twins = Twins(job, shard, Adam, make).run()
    for params in (twins.params, twins.twin_params):
        params["t"].copy_from(normal(5, (45, 31)))
    twins.run()
    before = fine((job.rank,), {name: base.shape for name, base in bases[0].items()})
    assert_same_bits(bases[0]["s"].numpy()[:, 1::2], before["s"][:, 1::2])
    assert_same_bits(bases[0]["o"].numpy()[:1], before["o"][:1])


def case_complex_parameters(job, shard):
    def make(seed, values=fine):
        shapes = {"a": (300,), "t": (20, 30), "scalar": (), "wide": (200,), "real": (300,)}
        reals, imaginaries = values(seed, shapes), values((*seed, 1), shapes)
        result = {name: np.asarray(reals[name] + 1j * imaginaries[name], "complex64") for name in shapes}
        return result | {"t": result["t"].T, "wide": result["wide"].astype("complex128"), "real": reals["real"]}

    twins = Twins(job, shard, Adam, make)
    for step in range(3):
        twins.step([make((step, rank, 9), coarse) for rank in range(job.size)])
    twins.check()


def case_fewer_blocks_than_ranks(job, shard):
    for shapes in ({"a": ()}, {"a": (0,)}, {"a": (0,), "b": (257,), "c": (0, 2)}):
        twins = Twins(job, shard, Adam, on_device(job.device, shapes=shapes), max_grad_norm=math.inf)
        for _ in range(3):
            result, expected = twins.step()
            assert result.grad_norm == expected.grad_norm, (result, expected)
        twins.check()


def case_mixed_devices_and_dtypes(job, shard):
    other = "numpy" if job.device.info.name == "cpu" else "cpu"

    def make(seed):
        places = [(job.device, "float32"), (other, "float32"), (other, "float64"), (other, "bfloat16")] * 2
        return {f"p{n}": Matrix(normal([*seed, n], 400 + n, d), device=where) for n, (where, d) in enumerate(places)}

    twins = Twins(job, shard, Adam, make, max_grad_norm=math.inf)
    for _ in range(3):
        result, expected = twins.step()
        assert_close(result.grad_norm, expected.grad_norm, rtol=1e-6)
    twins.check()


def case_a_group_added_later(job, shard):
    twins = Twins(job, shard, Adam, on_device(job.device)).run()
    make = on_device(job.device, shapes={"late": (900,), "later": (3, 5)})
    for opt, params, seed in [(twins.opt, twins.params, job.rank), (twins.twin, twins.twin_params, 0)]:
        opt.add_group(added := make((seed, 4)), lr=0.25)
        params |= added
    twins.run()


def case_schedules_and_changed_options(job, shard):
    twins = Twins(job, shard, SGD, on_device(job.device), lr=0.5, schedule=schedules.Cosine(9)).run()
    for opt in (twins.opt, twins.twin):
        opt.lr, opt.momentum = 0.25, 0.5
    twins.run()


def case_halves_are_summed_in_float32(job, shard):
    # A share of the least float16 rounds to 0, two of the greatest overflow, and bfloat16 drops the small addends.
    for dtype, first, others in [("float16", 2.0**-24, 2.0**-24), ("float16", 65504, 65504), ("bfloat16", 256, 0.25)]:
        p = Matrix(np.zeros(600, dtype), device=job.device)
        opt = SGD({"p": p}, lr=2.0**-4, momentum=0.5, communicator=job.world, shard_state=shard)
        opt.step([Matrix(np.full(600, others if job.rank else first, dtype), device=job.device)])
        (momentum,) = (x for name, x in opt.state_dict()["state"]["p"].items() if name.startswith("momentum"))
        assert_close(momentum, (first + others * (job.size - 1)) / job.size, rtol=2e-7)


def case_low_precision_gives_one_process_bits(job, shard):
    for dtype, rounding, state in [("float16", "master", None), ("bfloat16", "master", "bfloat16")]:
        Twins(job, shard, Adam, on_device(job.device, dtype), rounding=rounding, state_dtype=state).run(dtype=dtype)


def case_noise_and_blocks_give_one_process_bits(job, shard):
    options = {"rounding": "stochastic", "state_dtype": "int8", "seed": 3}
    Twins(job, shard, Adam, on_device(job.device, "bfloat16"), **options).run(3, "bfloat16")


def case_clipping_and_skipping_together(job, shard):
    params, steps = put(job.device, fine((job.rank,))), []
    options = {"momentum": 0.5, "max_grad_norm": 2.0}
    opt = SGD(params, lr=0.1, skip_nonfinite=True, communicator=job.world, shard_state=shard, **options)
    samples = [3, 4, 5, 6][: job.size]
    spoilt = {1: (job.size - 1, "wide", np.inf), 3: (0, "one", np.nan)}
    # Squares of the greatest overflow, and the least is not clipped.
    for step, scale in enumerate([1, 1, 1e19, 1, 1e-3, 1]):
        ranks = [{name: np.asarray(x * np.float32(scale)) for name, x in fine((step, n)).items()} for n in range(4)]
        if step in spoilt:
            rank, name, value = spoilt[step]
            ranks[rank][name].flat[0] = value
        result = opt.step(put(job.device, ranks[job.rank]), samples=samples[job.rank])
        assert result.skipped == (step in spoilt), step
        if step not in spoilt:
            steps.append(np.concatenate([x.ravel() for x in mean(ranks[: job.size], samples).values()]))
            assert_close(result.grad_norm, np.linalg.norm(steps[-1]), rtol=1e-6)
            job.assert_same_on_all([result.grad_norm])
    start, end = (np.concatenate([x.ravel() for x in arrays.values()]) for arrays in (fine((0,)), got(params)))
    assert_close(end, follow(sgd, start, steps, 0.1, **options), atol=1e-6)
    assert opt.steps == 4
    job.assert_same_on_all([end])


def case_a_loss_scaler_backs_off_on_all_ranks(job, shard):
    twins, scaler, scales = Twins(job, shard, Adam, fine), LossScaler(256.0, growth_interval=2), []
    for step in range(5):
        scales.append(scale := scaler.scale)
        ranks, samples = [coarse((step, rank)) for rank in range(job.size)], samples_of(job.size, step)
        own = {name: np.asarray(x * scale, "float16") for name, x in ranks[job.rank].items()}
        if step != 1:
            twins.twin.step(narrowed(mean(ranks, samples)))
        elif job.rank == np.argmax(samples):
            own["row"][-1] = np.inf
        scaler.step(twins.opt, own, samples=samples[job.rank])
    assert scales == [256, 256, 128, 128, 256]
    twins.check()


def case_parameters_own_gradients(job, shard):
    p = tercet.Parameter(np.zeros(600, "float32"), device=job.device)
    opt = SGD([p], lr=1.0, communicator=job.world, shard_state=shard)
    p.grad = Matrix(np.full(600, job.rank * job.size, "float32"), device=job.device)
    opt.step()
    assert_close(p.numpy(), -sum(range(job.size)), rtol=2e-7)
    assert_close(p.grad.numpy(), job.rank * job.size)


def case_each_rank_keeps_its_share_of_the_state(job):
    params = fine((0,), {"a": (100, 300), "b": (10,), "c": (5000,), "d": (64, 64)})
    for options, block_bytes in [({}, 2 * 4 * 256), ({"state_dtype": "int8"}, 2 * (256 + 4))]:
        whole = Adam(params, **options).nbytes
        shares = job.everyones(Adam(params, communicator=job.world, shard_state=True, **options).nbytes)
        assert sum(shares) == whole
        assert max(shares) <= whole / job.size + block_bytes, shares


class _Spy:
    """Records the bytes of each buffer that MPI is handed."""

    def __init__(self, comm):
        self._comm, self.calls = comm, []

    def __getattr__(self, name):
        def call(*arguments):
            self.calls += [(name, memoryview(x[0]).nbytes) for x in arguments if isinstance(x, list)]
            return getattr(self._comm, name)(*arguments)

        return call


def case_small_messages(job, shard):
    spy, most = _Spy(job.world._ranks._data), 1000
    with ExitStack() as stack:
        stack.enter_context(patch.object(job.world._ranks, "_data", spy))
        for module in (parallel, shards, collectives):
            stack.enter_context(patch.object(module, "MESSAGE", most))
        twins = Twins(job, shard, Adam, on_device(job.device)).run(1)
        ranks = [coarse((rank,)) | ({} if rank else {"wide": None}) for rank in range(job.size)]
        twins.step(ranks)
        twins.check()
    if job.size > 1:
        assert max(nbytes for _, nbytes in spy.calls) <= 4 * most
        assert sum("educe" in name for name, _ in spy.calls) >= 2 * 6


def case_many_tensors_share_a_message(job, shard):
    twins = Twins(job, shard, Adam, lambda seed: fine(seed, {f"p{n}": (n % 37,) for n in range(100)})).run()
    with patch.object(job.world._ranks, "_data", spy := _Spy(job.world._ranks._data)):
        twins.step()
    expected = ["Reduce_scatter_block", "Allgather"] if shard else ["Allreduce"]
    assert [name for name, _ in spy.calls] == (expected if job.size > 1 else [])
