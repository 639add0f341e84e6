"""Sharded tensors against plain ones, on real ranks. Every case runs on every mesh, in one launch a world size."""

import copy
import io
import math
import traceback
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close

from autopar.errors import Error
from autopar.ir.layout import REPLICATED, Factor, axes_of, shape_of
from autopar.ir.mesh import FakeMesh
from autopar.ir.storage import Storage
from autopar.parameters.sharded import ShardedTensor, as_parameter, layout, local_part, relayout
from autopar.parameters.sharded.tensor import over
from tests.ranks import run_ranks

MESHES = {
    2: [FakeMesh(pp=2), FakeMesh(dp=2)],
    4: [FakeMesh([[3, 1], [0, 2]], dim_names=("pp", "tp")), FakeMesh(dp=2, tp=2)],
}
MATRIX = ((Factor(7),), (Factor(10),))
# Dimensions, the factor that each of up to two axes cuts, and the holders if there are stages.
TENSORS = [
    (MATRIX, (0, 0), (0,)),
    (MATRIX, (1, 0), (1,)),
    (((Factor(3, widths=(4, 2, 2)),), (Factor(5),)), (0, 1), (1,)),  # fused sections
    (((Factor(2),), (Factor(3), Factor(5), Factor(2))), (2, 1), (0, 1)),  # an inner factor, tied across stages
    (((Factor(1),), (Factor(3),)), (0, 0), (1,)),  # empty shards
    (((Factor(6),),), (REPLICATED, 0), (0,)),
    (((Factor(4),),), (REPLICATED, REPLICATED), (0, 1)),
    ((), (REPLICATED, REPLICATED), (1,)),
]


def storage_on(mesh, dims, cuts=(REPLICATED, REPLICATED), holders=(0, 1)):
    layout = (*cuts[: len(axes_of(mesh)) - 1], REPLICATED)
    return Storage(mesh, dims, layout, holders if "pp" in mesh.dim_names else (0,))


class World:
    """The tensors above on one mesh, each beside a plain twin."""

    def __init__(self, mesh):
        self.mesh, self.rank = mesh, dist.get_rank()
        ids = torch.tensor(mesh.process_ids).view(mesh.shape)
        self.device_mesh = DeviceMesh("cpu", ids, mesh_dim_names=mesh.dim_names)
        self.storages = [storage_on(mesh, *each) for each in TENSORS]

    def cut(self, whole, storage):
        return over(
            layout.ShardMemory(local_part(whole, storage, self.rank), layout.distribution_of(storage, self.device_mesh))
        )

    def unplanned(self, whole, storage):
        return as_parameter(whole.detach().clone(), storage_on(self.mesh, storage.dims), self.device_mesh, True)

    def plan(self, parameter, whole, storage):
        relayout(parameter, local_part(whole, storage, self.rank), storage, self.device_mesh)

    def parameters(self, count=None, dtype=torch.float64):
        storages = self.storages[:count]
        plain = [torch.nn.Parameter(torch.randn(shape_of(each.dims), dtype=dtype)) for each in storages]
        sharded = [self.unplanned(whole, storage) for whole, storage in zip(plain, storages)]
        for each in zip(sharded, plain, storages):
            self.plan(*each)
        return sharded, plain

    def give_gradients(self, sharded, plain):
        for parameter, twin in zip(sharded, plain):
            twin.grad = torch.randn_like(twin) * (100 if parameter.storage_layout.holders == (1,) else 1)
            parameter.grad = self.cut(twin.grad, parameter.storage_layout)

    def check(self, sharded, plain, **tolerances):
        """Compares local parts, so that every replica is checked."""
        for tensor, twin in zip(sharded, plain, strict=True):
            assert_close(tensor.local, local_part(twin, tensor.storage_layout, self.rank), **tolerances)


def gradients(parameters):
    return [parameter.grad for parameter in parameters]


def collectives(function):
    """The function's result, and how many collectives it made."""
    spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in ("all_gather", "all_reduce", "broadcast")}
    single = mock.patch.object(layout, "all_gather_single", wraps=layout.all_gather_single)
    with mock.patch.multiple(dist, **spies), single as gathers:
        return function(), sum(spy.call_count for spy in (*spies.values(), gathers))


def local_parts_follow_the_splits(world):
    for storage in world.storages:
        whole = expected = torch.randn(shape_of(storage.dims))
        at = (*(world.mesh.coordinates(world.rank)[axis.name] for axis in axes_of(world.mesh)[:-1]), 0)
        for axis, split in storage.grid.splits(storage.dims, storage.layout, at):
            expected = split.take(expected, at[axis])
        part = local_part(whole, storage, world.rank)
        assert torch.equal(part, expected if storage.holds(world.rank) else torch.empty(0))
        for dtype in (torch.float64, torch.bfloat16, torch.bool):
            assert torch.equal(world.cut(whole.to(dtype), storage).full_tensor(), whole.to(dtype))


def it_is_a_dtensor(world):
    for parameter, twin in zip(*world.parameters()):
        assert isinstance(parameter, DTensor) or torch.__version__ < "2.13"
        assert isinstance(parameter, torch.nn.Parameter)
        assert parameter.shape == twin.shape and parameter.tolist() == twin.tolist()
        assert collectives(partial(repr, parameter))[1] == 0
        replicated = parameter.redistribute(placements=[Replicate()] * world.mesh.ndim)
        assert_close(replicated.full_tensor(), twin)
        if all(isinstance(each, (Shard, Replicate)) for each in parameter.placements):
            stock = distribute_tensor(twin.detach(), world.device_mesh, parameter.placements, src_data_rank=None)
            assert torch.equal(stock.to_local().flatten(), parameter.local.flatten())
        (parameter.to_local().square().sum() + parameter.full_tensor().sum()).backward()
        world.check([parameter.grad], [2 * twin + 1])
    if world.mesh == FakeMesh(dp=2, tp=2):
        assert world.parameters(2)[0][1].placements == (Shard(1), Shard(0))


def copies_and_aliases(world):
    for parameter, twin in zip(*world.parameters()):
        duplicate, old = copy.deepcopy(parameter), parameter.data
        assert isinstance(duplicate, torch.nn.Parameter) and duplicate.requires_grad
        parameter.data.mul_(2)
        parameter.data = twin.detach() * 3
        world.check([duplicate, old, parameter], [twin, twin * 2, twin * 3])
        parameter.data = old
        with torch.inference_mode():
            world.check([parameter.detach(), parameter.to(torch.float32)], [twin * 2, twin.float() * 2])
            assert_close(parameter.reshape(-1).full_tensor(), twin.reshape(-1) * 2)


def what_cannot_be_right_raises(world):
    (parameter,), _ = world.parameters(1)
    wrongs = [
        lambda: torch.save(parameter, io.BytesIO()),
        lambda: parameter.data.t_(),
        lambda: dist.all_reduce(parameter.data),
        lambda: setattr(parameter, "data", torch.zeros(3)),
    ]
    for wrong in wrongs:
        with pytest.raises(Error):
            wrong()


def ops_equal_plain_ones(world):
    functions = [
        *(torch.sum, torch.mean, torch.max, torch.amin, torch.norm, torch.std, torch.argmax, torch.ones_like),
        lambda x: x.norm(-1),
        lambda x: (x > 0).sum(),
        lambda x: (x > 1).any(),
        lambda x: x.isfinite().all(),
        lambda x: (x.abs() + 1).min(),
        lambda x: x.half().mean(),
        lambda x: x.sum(-1),
        lambda x: x.softmax(-1),
        lambda x: x.flatten()[::2] * 2,
        lambda x: x.new_zeros(2),
        lambda x: x.float() * torch.tensor(2.0, dtype=torch.float64),
        lambda x: torch.where(x > 0, x, torch.arange(x.shape[-1] if x.ndim else 1)),
        lambda x: torch.ones(2, *x.shape) + x,
        lambda x: torch.zeros(x.shape, dtype=x.dtype).add_(x),
        lambda x: torch.add(x, x, alpha=2, out=torch.empty_like(x)),
        lambda x: torch.tensor(torch.equal(x, x + 1)),
    ]
    for parameter, twin in zip(*world.parameters()):
        for function in functions:
            result = function(parameter.detach())
            whole = result.full_tensor() if isinstance(result, ShardedTensor) else result
            assert_close(whole, function(twin.detach()), equal_nan=True)
    sharded, plain = world.parameters(2)
    assert_close(sharded[0] * sharded[1], plain[0] * plain[1])


def writes_reach_the_shards(world):
    writes = [
        lambda x: x[0].zero_(),
        lambda x: x.view(-1)[1::2].add_(1),
        lambda x: x.T.mul_(x.T.sum(0)),
        lambda x: x.chunk(2, 1)[1].neg_(),
        lambda x: x.__setitem__((0, 1), 5.0),
        lambda x: x.__setitem__(x > 1, 0.5),
        lambda x: x.cumsum_(1),
        lambda x: torch.cumsum(x + 1, 0, out=x),
    ]
    for parameter, twin in zip(*world.parameters(5)):
        row = parameter.data[0]
        for write in writes:
            write(parameter.data), write(twin.data)
            world.check([parameter], [twin])
        assert_close(row.clone(), twin.data[0])


def random_values_agree_between_ranks(world):
    sharded, plain = world.parameters()
    for parameters, seed in ((sharded, world.rank), (plain, 0)):
        torch.manual_seed(seed)
        for parameter in parameters:
            torch.nn.init.normal_(parameter)
            parameter.data.add_(torch.rand_like(parameter))
    world.check(sharded, plain)


def follow(world, make, count=None, communicates=False, **tolerances):
    sharded, plain = world.parameters(count)
    outsiders = [torch.ones(3, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    optimizers = [
        make([{"params": each[:1]}, {"params": [*each[1:], outsider], "lr": 0.05}], lr=0.1)
        for each, outsider in zip((sharded, plain), outsiders)
    ]
    for _ in range(2):
        world.give_gradients(sharded, plain)
        for optimizer, outsider in zip(optimizers, outsiders):
            outsider.grad = outsider.detach() * 2
            assert collectives(optimizer.step)[1] == 0 or communicates
            optimizer.zero_grad(set_to_none=False)
        optimizers[0].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    world.check([*sharded, *gradients(sharded)], [*plain, *gradients(plain)], **tolerances)
    assert_close(*outsiders)


def elementwise_optimizers_never_communicate(world):
    for form in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        follow(world, partial(torch.optim.AdamW, amsgrad=True, **form))
        follow(world, partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1, **form))
        follow(world, partial(torch.optim.Adagrad, initial_accumulator_value=0.5, **form))
    for name in ("RMSprop", "Adamax", "NAdam", "RAdam", "Adadelta", "ASGD"):
        for foreach in (False, True):
            follow(world, partial(getattr(torch.optim, name), foreach=foreach))


def optimizers_that_are_not_elementwise(world):
    follow(world, torch.optim.Muon, count=5, communicates=True, atol=5e-3, rtol=0)  # it works in bfloat16
    for foreach in (False, True):
        follow(world, partial(torch.optim.Adafactor, foreach=foreach), communicates=True)
        follow(world, partial(torch.optim.Rprop, foreach=foreach), count=3, communicates=True)
    sharded, plain = world.parameters(3)
    for parameters in (sharded, plain):
        optimizer = torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe")

        def closure(optimizer=optimizer, parameters=parameters):
            optimizer.zero_grad()
            loss = sum((parameter - 1).pow(4).sum() for parameter in parameters)
            loss.backward()
            return loss

        optimizer.step(closure)
    world.check(sharded, plain)


def clipping_counts_each_element_once(world):
    sharded, plain = world.parameters()
    for order in (2, 1, 3.5, 0, math.inf, -math.inf):
        for foreach in (None, True, False):
            world.give_gradients(sharded, plain)
            norm, count = collectives(partial(clip_grad_norm_, sharded, 0.5, order, foreach=foreach))
            assert type(norm) is torch.Tensor and (count == 1 or foreach is False)
            assert_close(norm, clip_grad_norm_(plain, 0.5, order))
            world.check(gradients(sharded), gradients(plain))
    for foreach in (True, False):
        world.give_gradients(sharded, plain)
        clip_grad_value_(sharded, 0.3, foreach), clip_grad_value_(plain, 0.3)
        world.check(gradients(sharded), gradients(plain))
    sharded[1].grad[6, 9] = math.nan
    assert clip_grad_norm_(sharded, 1.0, math.inf).isnan()


def overflow_on_one_shard_skips_every_update(world):
    for fused in (False, True):
        sharded, plain = world.parameters(dtype=torch.float32)
        runs = [(each, torch.optim.AdamW(each, fused=fused), torch.amp.GradScaler("cpu")) for each in (sharded, plain)]
        for overflow in (False, True, False):
            world.give_gradients(sharded, plain)
            for parameters, optimizer, scaler in runs:
                scaler.scale(torch.ones(()))
                if overflow:
                    parameters[1].grad[6, 9] = math.inf
                scaler.step(optimizer)
                scaler.update()
            world.check(sharded, plain)
        assert runs[0][2].get_scale() == runs[1][2].get_scale() == 2.0**15


def penalties_and_hooks_back_propagate(world):
    penalties = [torch.sum, torch.norm, lambda x: x.square().sum(), lambda x: x.reshape(-1)[0].exp(), torch.max]
    for penalty in penalties:
        sharded, plain = world.parameters()
        for parameters in (sharded, plain):
            parameters[0].register_hook(lambda gradient: gradient / gradient.norm())
            parameters[1].register_hook(lambda gradient: gradient - gradient.mean(0))
            for _ in range(2):
                sum(map(penalty, parameters)).backward()
        world.check(gradients(sharded), gradients(plain))
    sharded, plain = world.parameters(2)
    for first, second in (sharded, plain):
        (first * second).sum().backward()
    assert [gradient.storage_layout for gradient in gradients(sharded)] == world.storages[:2]
    world.check(gradients(sharded), gradients(plain))


def stock_module_methods_work(world):
    sharded, plain = world.parameters()
    modules = [torch.nn.ParameterList(each) for each in (sharded, plain)]
    vector = torch.randn(sum(twin.numel() for twin in plain), dtype=torch.float64)
    world.give_gradients(sharded, plain)
    for module in modules:
        torch.nn.utils.vector_to_parameters(vector.clone(), module.parameters())
        assert_close(torch.nn.utils.parameters_to_vector(module.parameters()), vector)
    modules[0].load_state_dict({name: value.mul_(2) for name, value in modules[1].state_dict().items()})
    reference, seen = weakref.ref(sharded[0]), []
    sharded[0].register_hook(seen.append)
    averages = [torch.optim.swa_utils.AveragedModel(module.float().to("cpu")) for module in modules]
    for average, module in list(zip(averages, modules)) * 2:
        module[0].data.add_(1)
        average.update_parameters(module)
    world.check([*sharded, *gradients(sharded)], [*plain, *gradients(plain)])
    world.check(*(average.parameters() for average in averages))
    modules[0][0].sum().backward()
    assert reference() is modules[0][0] and len(seen) == 1


def autograd_accumulates_shards(world):
    sharded, plain = world.parameters()

    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *parameters):
            return torch.zeros(())

        @staticmethod
        def backward(ctx, _):
            return tuple(map(world.cut, plain, world.storages))

    kept = list(map(world.cut, plain, world.storages))
    assert collectives(lambda: torch.autograd.backward(sharded, kept))[1] == 0
    assert collectives(Step.apply(*sharded).backward)[1] == 0
    world.check([*gradients(sharded), *kept], [*(2 * twin for twin in plain), *plain])


def relaying_keeps_state_hooks_and_aliases(world):
    for form in ({}, {"foreach": True}, {"fused": True}):
        _, plain = world.parameters()
        sharded = list(map(world.unplanned, plain, world.storages))
        optimizers = [torch.optim.AdamW(each, **form) for each in (sharded, plain)]
        reference, alias, seen = weakref.ref(sharded[0]), sharded[0].detach(), []
        sharded[0].register_hook(seen.append)
        for parameters, optimizer in zip((sharded, plain), optimizers):
            sum(parameter.square().sum() for parameter in parameters).backward()
            optimizer.step()
        for parameter, storage in zip(sharded, world.storages):
            world.plan(parameter, parameter.local, storage)
        for parameters, optimizer in zip((sharded, plain), optimizers):
            parameters[0].sum().backward()
            assert collectives(optimizer.step)[1] == 0
        world.check([*sharded, alias], [*plain, plain[0]])
        assert [optimizers[0].state[each]["exp_avg"].storage_layout for each in sharded] == world.storages
        assert reference() is sharded[0] and len(seen) == 2


def parameters_without_memory(world):
    _, plain = world.parameters()
    sharded = [world.unplanned(twin.to("meta"), storage) for twin, storage in zip(plain, world.storages)]
    optimizers = [torch.optim.Adagrad(each, initial_accumulator_value=0.5) for each in (sharded, plain)]
    for use in (torch.sum, torch.nn.init.zeros_, torch.nn.init.normal_, torch.clone):
        with pytest.raises(Error, match="prepare"):
            use(sharded[0])
    for each in zip(sharded, plain, world.storages):
        world.plan(*each)
    world.give_gradients(sharded, plain)
    for optimizer in optimizers:
        optimizer.step()
    world.check(sharded, plain)


CASES = [
    local_parts_follow_the_splits,
    it_is_a_dtensor,
    copies_and_aliases,
    what_cannot_be_right_raises,
    ops_equal_plain_ones,
    writes_reach_the_shards,
    random_values_agree_between_ranks,
    elementwise_optimizers_never_communicate,
    optimizers_that_are_not_elementwise,
    clipping_counts_each_element_once,
    overflow_on_one_shard_skips_every_update,
    penalties_and_hooks_back_propagate,
    stock_module_methods_work,
    autograd_accumulates_shards,
    relaying_keeps_state_hooks_and_aliases,
    parameters_without_memory,
]


def run_cases():
    failures = {case.__name__: [] for case in CASES}
    for world in map(World, MESHES[dist.get_world_size()]):
        for case in CASES:
            torch.manual_seed(0)
            try:
                case(world)
            except (Exception, pytest.fail.Exception):
                failures[case.__name__].append(f"rank {world.rank} of {world.mesh}: {traceback.format_exc()}")
    return failures


@pytest.fixture(scope="module", params=MESHES)
def failures(request):
    return run_ranks(run_cases, request.param, timeout=90)


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_real_ranks(failures, case):
    found = [failure for rank in failures for failure in rank[case]]
    assert not found, found[0]
