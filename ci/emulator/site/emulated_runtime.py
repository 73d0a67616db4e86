"""Supplies what `torch.cuda` would ask of the CUDA runtime. torch's own Python code runs on top of it."""

import ctypes
import os
import warnings
from types import SimpleNamespace

import torch

library = ctypes.CDLL(os.environ["CUDA_EMULATOR_LIBRARY"])
PROPERTIES = SimpleNamespace(
    name="Emulated GPU", major=9, minor=0, total_memory=2**36, multi_processor_count=1, gcnArchName="", uuid=""
)
started_in: int | None = None  # the process that started the driver, whose forks cannot use it


def start_driver():
    global started_in
    started_in = started_in or os.getpid()


def count_through_the_driver():
    start_driver()
    return library.device_count()


def make_context():
    if not count_through_the_driver():
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda.default_generators = (torch.default_generator,) * library.device_count()  # the kernels draw from it


def forget_context():
    torch.cuda._initialized = False


def exchange_device(index):
    before = library.current_device()
    if index >= library.device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    if index >= 0:
        torch.cuda._lazy_init()
        library.set_device(index)
    return before


def returning(value):
    """Return a stand-in for a call that needs a context, and has nothing else to do."""

    def call(*_, **__):
        torch.cuda._lazy_init()
        return value

    return call


class Event:
    """All work is done by the time that its call returns, so there is never anything to wait for."""

    __init__ = record = wait = synchronize = returning(None)
    query, elapsed_time = returning(True), returning(1.0)


class Stream:
    __init__ = __enter__ = __exit__ = wait_stream = wait_event = synchronize = returning(None)
    query, is_capturing = returning(True), returning(False)

    def record_event(self, event=None):
        return event or Event()


def resize(storage, size, on_cpu=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return on_cpu(storage, size)
    library.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


def moved(storage, *, device, non_blocking=False):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).to(device).untyped_storage()


def clone_storage(storage, on_host=torch.UntypedStorage.clone):
    """A CPU build cannot make a bare storage on a GPU, which a deep copy of a tensor there asks for."""
    if storage.device.type != "cuda":
        return on_host(storage)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def install():
    torch.UntypedStorage.clone = clone_storage
    cuda = torch.cuda
    torch._C._cuda_getDeviceCount, torch._C._cuda_init = count_through_the_driver, make_context
    torch._C._cuda_getDevice, torch._C._cuda_setDevice = lambda: library.current_device(), exchange_device
    torch._C._cuda_synchronize = torch._C._cuda_getCurrentRawStream = returning(None)
    cuda._cudart, cuda._device_count_nvml = object(), lambda: library.device_count()
    cuda._exchange_device = cuda._maybe_exchange_device = exchange_device
    cuda._is_in_bad_fork = lambda: started_in not in (None, os.getpid())
    os.register_at_fork(after_in_child=forget_context)

    cuda.mem_get_info = returning((PROPERTIES.total_memory, PROPERTIES.total_memory))
    cuda.get_device_properties, cuda.is_bf16_supported = returning(PROPERTIES), returning(True)
    cuda.Stream, cuda.Event = Stream, Event
    cuda.stream = cuda.current_stream = cuda.default_stream = Stream
    cuda.set_stream = torch.Tensor.record_stream = returning(None)
    cuda.is_current_stream_capturing = returning(False)
    cuda.nvtx.range_push = cuda.nvtx.range_pop = lambda *_: None
    for module in (cuda, cuda.memory):
        module.memory_stats = lambda *_, **__: {}
        module.empty_cache = module.reset_peak_memory_stats = lambda *_, **__: None

    torch.UntypedStorage.resize_, torch.UntypedStorage.to = resize, moved
    torch.UntypedStorage.cpu = lambda storage: moved(storage, device="cpu")
    warnings.filterwarnings("ignore", "An output with one or more elements was resized")  # by the CPU's kernels
