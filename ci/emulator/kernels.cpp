// The operators of the emulated devices. Those that make, view or copy a tensor are written out here.
// Every other one checks its arguments' devices as CUDA does, and then runs the CPU's kernel.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <atomic>
#include <span>

using namespace c10;
using at::Tensor;
using std::optional;

extern "C" void resize_storage(StorageImpl* storage, size_t bytes);

// On a real GPU, the host waits for the device whenever it reads a value from it.
static std::atomic<long> waits = 0;
extern "C" long waits_so_far() { return waits; }

// Returns a CPU tensor over the same memory.
static Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  auto keep_alive = [storage = tensor.storage()](void*) {};
  void* data = tensor.numel() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
  return at::from_blob(data, tensor.sizes(), tensor.strides(), keep_alive, at::dtype(tensor.dtype()));
}

// Making tensors.

static Tensor poisoned(Tensor fresh) {  // as CUDA's kernels do under torch.use_deterministic_algorithms
  if (at::globalContext().deterministicAlgorithms() && fresh.is_floating_point()) on_host(fresh).fill_(NAN);
  return fresh;
}

static Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device,
                    optional<bool>, optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  DispatchKeySet cuda(DispatchKey::CUDA);
  return poisoned(at::detail::empty_generic(size, GetAllocator(kCUDA), cuda, dtype_or_default(dtype), format));
}

static Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                            optional<Device> device, optional<bool>) {
  OptionalDeviceGuard guard(device);
  DispatchKeySet cuda(DispatchKey::CUDA);
  return poisoned(at::detail::empty_strided_generic(size, stride, GetAllocator(kCUDA), cuda, dtype_or_default(dtype)));
}

static const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage().unsafeGetStorageImpl(), bytes);
  return tensor;
}

// Viewing them.

static Tensor as_strided(const Tensor& tensor, IntArrayRef size, IntArrayRef stride, optional<int64_t> offset) {
  return at::native::as_strided_tensorimpl(tensor, size, stride, offset);
}

static Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TensorImpl* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(storage);
  inner->set_storage_offset(offset);
  stride.data() ? inner->set_sizes_and_strides(size, stride) : inner->set_sizes_contiguous(size);
  return tensor;
}

// Copying them. The fallback's own copies are no waits.

static thread_local bool in_fallback = false;

static Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  waits += from.is_cuda() && !to.is_cuda() && !non_blocking && !in_fallback;
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

static Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  return to.resize_(from.sizes()).copy_(from);
}

static Scalar item(const Tensor& tensor) {
  waits += 1;
  return on_host(tensor).item();
}

// All other operators.

static std::span<IValue> arguments(const OperatorHandle& op, Stack* stack) {
  return std::span(*stack).last(op.schema().arguments().size());
}

// Replaces each tensor in an argument, which may be a list of lists.
static void replace_tensors(IValue& argument, const std::function<Tensor(const Tensor&)>& change) {
  if (argument.isTensor() && argument.toTensor().defined()) argument = change(argument.toTensor());
  if (!argument.isList()) return;
  impl::GenericList changed(argument.toList().elementType());
  for (IValue item : argument.toList()) {
    replace_tensors(item, change);
    changed.push_back(item);
  }
  argument = changed;
}

static void require_one_device(const OperatorHandle& op, Stack* stack) {
  const std::string& name = op.schema().name();
  optional<Device> seen;
  for (IValue argument : arguments(op, stack)) {
    replace_tensors(argument, [&](const Tensor& tensor) {
      bool is_index = name.starts_with("aten::index") && !tensor.is_floating_point();
      if (tensor.is_cpu() && (tensor.dim() == 0 || is_index)) return tensor;  // CUDA takes these from the host
      TORCH_CHECK(!seen || *seen == tensor.device(), "Expected all tensors to be on the same device, but found ",
                  *seen, " and ", tensor.device(), " in ", name);
      seen = tensor.device();
      return tensor;
    });
  }
}

// Where TF32 is allowed, a matrix product reads only the first 10 bits of each fp32 mantissa.
static void round_to_tf32(const OperatorHandle& op, Stack* stack) {
  const std::string& name = op.schema().name();
  const char* forbidden = std::getenv("NVIDIA_TF32_OVERRIDE");
  if (!name.ends_with("mm") || (forbidden && *forbidden == '0')) return;
  if (at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) != at::Float32Precision::TF32) return;
  bool has_summand = name.find("add") != std::string::npos;
  for (IValue& factor : arguments(op, stack).subspan(has_summand, 2)) {
    replace_tensors(factor, [](const Tensor& x) {
      return x.dtype() == kFloat ? x.view(kInt).bitwise_and(~0x1fff).view(kFloat) : x;
    });
  }
}

static void run_on_cpu(const OperatorHandle& op, Stack* stack) {
  require_one_device(op, stack);
  round_to_tf32(op, stack);
  if (op.schema().name() == "aten::native_batch_norm") {
    // Its schema does not say that it writes the running statistics, so they would not be copied back.
    for (IValue& statistic : arguments(op, stack).subspan(3, 2)) replace_tensors(statistic, on_host);
  }
  in_fallback = true;
  std::shared_ptr<void> on_leaving(nullptr, [](void*) { in_fallback = false; });
  at::native::cpu_fallback(op, stack);
}

// Collectives. torch still picks the backend by the tensors' device, and that backend then gets host tensors.

static void communicate(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  for (IValue& argument : arguments(op, stack)) {
    replace_tensors(argument, [](const Tensor& tensor) {
      TORCH_CHECK(!tensor.is_cuda() || tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
      return on_host(tensor);
    });
  }
  op.redispatchBoxed(keys, stack);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("as_strided", as_strided);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("copy_", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("_local_scalar_dense", item);
  library.impl("record_stream", [](Tensor&, Stream) {});
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  for (const char* name :
       {"allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "gather_", "scatter_", "allgather_",
        "_allgather_base_", "allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_",
        "reduce_scatter_tensor_coalesced_", "alltoall_base_", "send", "recv_", "barrier"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&communicate>());
  }
}
