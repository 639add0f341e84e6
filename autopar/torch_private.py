"""Every private torch name that autopar uses, so that a new torch release is checked in one place."""

# ruff: noqa: F401 (other modules import these names from here)
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.source import ConstantSource
from torch._higher_order_ops.associative_scan import generic_associative_scan
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import flex_attention
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import GetAttrKey, register_pytree_node, tree_flatten, tree_leaves, tree_map_only
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._thunk import Thunk

# Flex attention.
FLEX_ONE_BLOCK = flex_attention._LARGE_SPARSE_BLOCK_SIZE  # the block size of a call with no BlockMask
FLEX_DEVICE_CHECK = flex_attention, "_validate_device"

# Tensors and modules.
HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"  # a tensor's tables of them
hooks_of = attrgetter(*HOOKS)
parameters_of, buffers_of, children_of = map(attrgetter, ("_parameters", "_buffers", "_modules"))
unsaved_buffers_of = attrgetter("_non_persistent_buffers_set")
is_zero_tensor = methodcaller("_is_zerotensor")
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
scheduler_steps = attrgetter("_step_count")
DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"  # the first attribute that DDP asks a model for
active_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module  # the one whose forward is running
CALL_OVERRIDE = "_compiled_call_impl"  # a module that has this attribute calls it, in place of its hooks and forward
BatchNorm = torch.nn.modules.batchnorm._BatchNorm

# Kernels.
foreach_add_, foreach_norm, is_all_true = torch._foreach_add_, torch._foreach_norm, torch._is_all_true
truncated_normal = torch.nn.init._no_grad_trunc_normal_
onednn_enabled = torch._C._get_mkldnn_enabled
mark_dynamic = torch._dynamo.maybe_mark_dynamic  # asks torch.compile for a kernel that takes any size there

# Autograd.
next_sequence_number, sequence_number = torch.autograd._get_sequence_nr, methodcaller("_sequence_nr")
current_backward_pass = torch._C._current_graph_task_id  # the number of the one that this thread is in, or -1
under_transform = torch._C._are_functorch_transforms_active  # whether the caller is inside a torch.func transform
replay_views = torch.autograd._force_original_view_tracking
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView  # as quick as inference mode, but makes ordinary tensors
profiling = torch.autograd._profiler_enabled

# Modes and tracing.
disable_dispatch_modes = _disable_current_modes
disabled_torch_function = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
to_functional, from_functional = torch._to_functional_tensor, torch._from_functional_tensor
is_functional, sync_functional = torch._is_functional_tensor, torch._sync
share_storage = torch._functionalize_unsafe_set  # type: ignore[attr-defined]
guards_suppressed = ShapeEnv._suppress_guards_tls  # whether a symbolic size is now read without a guard
LazyGraphModule = _LazyGraphModule  # generates its code when that is first asked for
_FUNCTIONALIZE = torch._C.DispatchKey.Functionalize

# What a trace patches.
CHECK_WITH = torch, "_check_with"  # what torch._check and its relatives call
FX_TRACING_FLAG = torch.fx._symbolic_trace, "_is_fx_tracing_flag"
# What torch.utils.checkpoint runs around a function, before torch 2.14 and since.
CHECKPOINT_GENERATORS = "_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl"


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def overload_of(op: Any) -> Any:
    """The op behind what `torch.library.custom_op` returns; anything else as it is."""
    return getattr(op, "_opoverload", op)


def has_kernel(op: OpOverload, key: str) -> bool:
    """Whether `op` has a kernel of its own for the dispatch key of that name."""
    key = getattr(torch._C.DispatchKey, key)
    return key in op.py_kernels or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call by its name in the schema, defaults included."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args)) | kwargs


def written_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a call that `op`'s schema says it writes."""
    values = named_arguments(op, args, kwargs)
    return [values[argument.name] for argument in op._schema.arguments if argument.is_write]


def version_of(tensor: torch.Tensor) -> int:
    """A count of the writes to a tensor and to its views."""
    return tensor._version


def mark_parameter(tensor: Any, is_one: bool) -> None:
    tensor._is_param = is_one


def is_parameter(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "_is_param", False)


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors share `tensor`'s memory, plus a constant."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Lets stock clipping and optimizers pick their foreach form for a tensor subclass."""
    from torch.optim.optimizer import _foreach_supported_types as in_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as in_clipping

    in_optimizers.append(kind)
    in_clipping.append(kind)


def dtensor_spec(tensor: torch.Tensor, device_mesh: object, placements: tuple[object, ...]) -> object:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
    return DTensorSpec(device_mesh, placements, meta)  # type: ignore[arg-type]


def global_module_hooks() -> list[dict[int, Any]]:
    return [table for name, table in vars(torch.nn.modules.module).items() if name.endswith("_hooks")]


def call_past_override(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def check_batch_norm_input(module: Any, tensor: torch.Tensor) -> None:
    module._check_input_dim(tensor)


def pytree_node(value: Any) -> Any:
    """The functions that take `value` apart and put it together again, or None if it is a leaf."""
    return _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(value))


@contextmanager
def untraced() -> Iterator[None]:
    """Within a trace: torch's functions make and take real tensors, and nothing is recorded."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def lean_tracing() -> Iterator[None]:
    """Within make_fx: records no torch function on the nodes, and traces through `torch.compile`d code."""
    with proxy_tensor._temp_remove_metadata_torch_function_mode(), torch.compiler.set_stance("force_eager"):
        yield


def control_flow_op(name: str) -> tuple[Any, str]:
    """The module and the variable by which `cond`, `while_loop` or `scan` calls its op, once its arguments are flat."""
    return import_module(f"torch._higher_order_ops.{name}"), f"{name}_op"


def overwrite_functional(tensor: Any, value: torch.Tensor) -> None:
    """Makes a `FunctionalTensor`, and with it every view of its memory, stand for `value`."""
    torch._functionalize_replace(tensor.elem, value)
    torch._functionalize_commit_update(tensor.elem)
    sync_functional(tensor.elem)


def functionalized_view(op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a view op on C++ functional tensors, as `FunctionalTensorMode` would."""
    include = torch._C._dispatch_tls_local_include_set().add(_FUNCTIONALIZE)
    exclude = torch._C._dispatch_tls_local_exclude_set().remove(_FUNCTIONALIZE) - FunctionalTensor._extra_dispatch_keys
    with torch._C._ForceDispatchKeyGuard(include, exclude):
        before = torch._functionalize_enable_reapply_views(True)  # type: ignore[attr-defined]
        try:
            return op._op_dk(_FUNCTIONALIZE, *args, **kwargs)
        finally:
            torch._disable_functionalization()
            torch._functionalize_enable_reapply_views(before)  # type: ignore[attr-defined]


def fake_like(example: Any, base: torch.Tensor | None) -> torch.Tensor:
    """A new fake tensor with `example`'s metadata, on the storage of `base` if there is one. No mode sees it made."""
    with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():  # type: ignore[attr-defined]
        if base is None:
            meta = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device="meta")
        else:
            meta = torch.empty(0, dtype=example.dtype, device="meta")
            meta.set_(base.untyped_storage(), example.storage_offset(), example.shape, example.stride())
    kind, device = type(example), example.fake_device
    fake = torch.Tensor._make_subclass(kind, meta, False, dispatch_device=True, device_for_backend_keys=device)
    vars(fake).update(vars(example))
    return fake


def proxy_slot(proxy: Any) -> Any:
    """What make_fx's tracer keeps for a tensor that is not a constant."""
    return proxy_tensor._ProxyTensor(proxy, None)


def is_folded(tensor: torch.Tensor) -> bool:
    """Whether a traced tensor is a small constant, on which torch runs ops instead of tracing them."""
    if not isinstance(tensor, FunctionalTensor):
        return False
    return getattr(from_functional(tensor.elem), "constant", None) is not None


def tensor_of(node: torch.fx.Node) -> torch.Tensor:
    """Within make_fx and functionalization: a tensor that stands for a node of the graph."""
    tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    fake = fake_like(node.meta["val"], None)
    tracer.tensor_tracker[fake] = proxy_slot(torch.fx.Proxy(node, tracer))
    return FunctionalTensor.to_functional(fake)


def gloo_options(devices: list[Any], timeout: Any) -> Any:
    options = torch.distributed.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout, options._threads = devices, timeout, 2 * len(devices)
    return options


def onednn_linear(*args: object) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default._op(*args)


def inductor_compile(module: torch.fx.GraphModule, examples: list[torch.Tensor]) -> Callable[..., Any]:
    """The generated code itself. Its caller checks shapes and strides, so it does not."""
    from torch._inductor import compile

    return compile(module, [*examples], {"size_asserts": False})
