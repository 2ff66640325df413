"""A second torch device, with real values. Import it first, in a process of its own, as it stays registered.

It is torch's spare backend. Its tensors lie in the host's memory, and each operator borrows the CPU's kernel by showing
it that memory under the CPU's name. It fails as a GPU or Apple's would: on mixed devices, on `.numpy()`, on float64 and
on `_assert_async`. `host_reads` lists each wait for a value. It shows no real rounding, memory or timing.
"""

import ctypes
import os
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "simulated"
host_reads = []

_READING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "bincount"}
_COPYING = {"copy_", "_copy_from", "_copy_from_and_resize", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ONLY_STRIDES = {"as_strided", "view", "_reshape_alias", "unfold", "is_set_to", "set_"}
_DLPACK_CPU, _DLPACK_SPARE = 1, 12
_aten, _keys = torch.ops.aten, torch._C.DispatchKey


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def is_bf16_supported(self, *_, **__):
        return True

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def _nothing(self, *_, **__):
        pass

    set_rng_state = set_device = synchronize = empty_cache = _nothing


backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
DEVICE = torch.device(NAME, 0)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _seen_as(tensor, dlpack_device):
    """The same storage under another device's name. In a DLPack tensor, that name follows the data's pointer."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    with torch._C._AutoDispatchBelowADInplaceOrView():
        capsule = torch._C._to_dlpack(tensor.as_strided([count], [1], 0))
        place = _address_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        (ctypes.c_int32 * 2).from_address(place)[:] = dlpack_device, 0
        return torch._C._from_dlpack(capsule).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _check(name, args, kwargs):
    if name == "_assert_async":
        raise NotImplementedError("Apple's GPUs have no _assert_async before torch 2.13.")
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    indices = [one for one in args[1] if one is not None] if name in _INDEXING else []
    operands = [] if name in _COPYING else [one for one in tensors if not any(one is index for index in indices)]
    if any(one.is_cpu and one.ndim for one in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {DEVICE} and cpu.")
    if name in _READING or (name == "copy_" and args[0].is_cpu) or any(one.dtype == torch.bool for one in indices):
        host_reads.append(name)


def _on_the_cpu(operator, *args, **kwargs):
    _check(operator._opname, args, kwargs)
    outs = {one.name for one in operator._schema.arguments if one.is_out and _is_ours(kwargs.get(one.name))}
    owners = {}

    def lend(value, is_out=False):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if is_out and not value.numel():  # the kernel will resize it
            lent = torch.empty(0, dtype=value.dtype)
        else:
            lent = _seen_as(value, _DLPACK_CPU) if _is_ours(value) else value
        owners[id(lent)] = value, lent
        return lent

    def take_back(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in owners:
            if value.dtype == torch.float64:
                raise TypeError("Apple's GPUs have no float64.")
            return _seen_as(value, _DLPACK_SPARE)
        owner = owners[id(value)][0]
        return owner if owner.shape == value.shape else _adopt(owner, _seen_as(value, _DLPACK_SPARE))

    named = {name: tree_map(partial(lend, is_out=name in outs), value) for name, value in kwargs.items()}
    # A Python number in place of a tensor needs the overload for numbers.
    kinds = zip(operator._schema.arguments, args, strict=False)
    takes_number = any(str(kind.type) == "Tensor" and not torch.is_tensor(value) for kind, value in kinds)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        result = (operator.overloadpacket if takes_number else operator)(*tree_map(lend, args), **named)
        return tree_map(take_back, result)


def _adopt(tensor, other):
    return tensor.set_(other.untyped_storage(), other.storage_offset(), other.shape, other.stride())


def _resize(tensor, size, *, memory_format=None):
    is_same = tensor.shape == tuple(size)
    return tensor if is_same else _adopt(tensor, tensor.new_empty(size).to(memory_format=memory_format))


def _in_half(operator, *args, **kwargs):
    def cast(value):
        return value.to(torch.get_autocast_dtype(NAME)) if _is_ours(value) and value.is_floating_point() else value

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_keys.AutocastPrivateUse1)):
        return operator(*tree_map(cast, args), **tree_map(cast, kwargs))


def _kernel_for(full_name):
    name, _, overload = full_name.removeprefix("aten::").partition(".")
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
    if name == "convolution_overrideable":
        return partial(_on_the_cpu, _aten.convolution.default)
    if name in ("_fused_sdp_choice", "is_pinned") or has("CompositeImplicitAutograd"):
        return None
    if not (has("CPU") or full_name in ("aten::copy_", "aten::convolution", "aten::convolution_backward")):
        return None
    operator = getattr(getattr(_aten, name), overload or "default")
    if name in _ONLY_STRIDES:
        return partial(operator.redispatch, torch._C.DispatchKeySet(_keys.CPU))
    return _resize if name == "resize_" else partial(_on_the_cpu, operator)


def _copy_storage(storage, device):
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(device, copy=True).untyped_storage()


_kernels, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for _name in torch._C._dispatch_get_all_op_names():
    if _name.startswith("aten::") and (_kernel := _kernel_for(_name)):
        _kernels.impl(_name, _kernel, "PrivateUse1")
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in ("linear", "conv2d", "matmul", "bmm", "addmm", "scaled_dot_product_attention"):
    _kernels.impl(_name, partial(_in_half, getattr(_aten, _name).default), "AutocastPrivateUse1")

# A backend in Python has no allocator and no thread of its own.
torch.UntypedStorage.clone = lambda storage: _copy_storage(storage, storage.device)
torch.UntypedStorage.cpu = lambda storage: _copy_storage(storage, "cpu")
torch.serialization.register_package(
    1, lambda _: None, lambda storage, place: _copy_storage(storage, DEVICE) if NAME in place else None
)
torch.Tensor.pin_memory = lambda tensor, *_: tensor
torch.accelerator.empty_cache = lambda: None
torch.autograd.set_multithreading_enabled(False)
os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)


from transformers import training_args  # noqa: E402

training_args.is_torch_bf16_gpu_available = lambda: True  # it knows only real devices
