"""Replaces each CUDA kernel of PyTorch with one that computes on the CPU, in the same memory."""

import warnings
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from tests.mock_cuda.cuda_only import STAND_INS

CPU = torch.device("cpu")
# These launch no kernel, so PyTorch's own CUDA code runs.
NATIVE = frozenset(
    """empty empty_strided as_strided view _unsafe_view _reshape_alias unfold view_as_real
    view_as_complex resize_ resize_as_ set_ is_set_to record_stream is_pinned _pin_memory
    _local_scalar_dense _fused_sdp_choice _efficientzerotensor""".split()
)
COPIES = frozenset(("copy_", "_foreach_copy_"))
INDEXING = frozenset(("index", "index_put", "index_put_", "_index_put_impl_"))

_library = torch.library.Library("aten", "IMPL")


def replaced_names():
    """The overloads, such as `add.Tensor`, that would launch a kernel on a GPU."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    names |= STAND_INS.keys() | {"copy_"}
    return sorted(name for name in names if name.partition(".")[0] not in NATIVE)


def install():
    own_norms = torch.library.get_kernel("aten::_foreach_norm.Scalar", "CUDA")
    fused_norms = Kernel("_foreach_norm.Scalar")

    def norms(keys, tensors, *args, **kwargs):
        """For tensors of several dtypes, PyTorch runs a loop of operators, which autocast sees."""
        if len({tensor.dtype for tensor in tensors}) > 1:
            return own_norms.call_boxed(keys, tensors, *args, **kwargs)
        return fused_norms(tensors, *args, **kwargs)

    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that kernels are overridden
        for name in replaced_names():
            _library.impl(name, Kernel(name), "CUDA", allow_override=True)
        _library.impl("_foreach_norm.Scalar", norms, "CUDA", with_keyset=True, allow_override=True)


def host_view(tensor):
    """A CPU tensor on the memory of a CUDA tensor."""
    storage, view = tensor.untyped_storage(), torch.empty(0, dtype=tensor.dtype)
    if not storage.nbytes():
        return view.new_empty_strided(tensor.shape, tensor.stride())
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), CPU, storage.nbytes()
    )
    return view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def device_copy(tensor):
    """A CUDA tensor from PyTorch's allocator, with the values and the strides of a CPU tensor."""
    if 0 in tensor.stride():
        tensor = tensor.contiguous()
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
    host_view(copy).copy_(tensor)
    return copy


def mapped(function, value):
    """Apply `function` to an argument or a result, or to each item if it is a sequence."""
    if type(value) in (list, tuple):
        return type(value)([mapped(function, item) for item in value])
    return function(value)


@contextmanager
def seeded_by_the_device():
    """Draws follow the CUDA generator and move it on. They leave the CPU's generator alone."""
    generator = torch.cuda.default_generators[0]
    seed = hash((generator.initial_seed(), generator.get_offset())) % 2**62
    generator.set_offset(generator.get_offset() + 4)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


class Kernel:
    """The mock's kernel for one overload of an operator, such as `add.Tensor`."""

    def __init__(self, name):
        self.name, _, overload = name.partition(".")
        self.operator = getattr(getattr(torch.ops.aten, self.name), overload or "default")
        self.compute = STAND_INS.get(name, self.on_cpu)
        arguments = self.operator._schema.arguments
        self.tensor_slots = [i for i, a in enumerate(arguments) if str(a.type) == "Tensor"]
        is_tagged = torch.Tag.nondeterministic_seeded in self.operator.tags
        self.draws = is_tagged and "attention" not in name

    def __call__(self, *args, **kwargs):
        # Nothing that watches operators may see the CPU's work, as nothing sees inside a kernel.
        with (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C._DisableAutocast(),
            seeded_by_the_device() if self.draws else nullcontext(),
        ):
            return self.run(args, kwargs)

    def run(self, args, kwargs):
        originals = {}  # by the id of each tensor that the CPU gets: that tensor, and the argument

        def to_host(value):
            if isinstance(value, Tensor):
                self.check_device(value, args)
                view = host_view(value) if value.is_cuda else value
                originals[id(view)] = view, value
                return view
            if isinstance(value, torch.device):
                return CPU
            return None if isinstance(value, torch.Generator) else value

        def to_device(value):
            if not isinstance(value, Tensor):
                return value
            if id(value) not in originals:
                return device_copy(value)
            original = originals[id(value)][1]
            if original.shape != value.shape:  # it is an empty `out`, which the operator resized
                host_view(original.resize_(value.shape)).copy_(value)
            return original

        named = {name: mapped(to_host, value) for name, value in kwargs.items()}
        return mapped(to_device, self.compute(*mapped(to_host, args), **named))

    def check_device(self, tensor, args):
        """As on a GPU, the CPU may give only single numbers, indices, and a copy's other side."""
        is_index = self.name in INDEXING and any(tensor is index for index in args[1])
        if tensor.is_cpu and tensor.ndim and not is_index and self.name not in COPIES:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:0 and cpu! ({self.operator})"
            )

    def on_cpu(self, *args, **kwargs):
        """A number that PyTorch wrapped in a tensor arrives here as a number again."""
        try:
            return self.operator(*args, **kwargs)
        except RuntimeError as error:
            if "Expected a value of type" not in str(error):  # most operators take it as it is
                raise
        args = list(args)
        for slot in self.tensor_slots:
            if slot < len(args) and isinstance(number := args[slot], int | float):
                args[slot] = torch.tensor(number, dtype=type(number))
        return self.operator(*args, **kwargs)
