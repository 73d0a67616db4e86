// Tells torch that CUDA devices exist: how many, which one is current, and how to allocate on one.
// A CPU build of torch has the slots for all of this, and leaves them empty.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <cstring>
#include <string_view>

using namespace c10;

static constexpr int GPUS = 4;
static thread_local DeviceIndex current = 0;

// Python calls the `extern "C"` functions through ctypes.
extern "C" int device_count() {
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!listed) return GPUS;
  return *listed && *listed != '-' ? std::min<int>(GPUS, 1 + std::ranges::count(std::string_view(listed), ',')) : 0;
}
extern "C" int current_device() { return current; }
extern "C" void set_device(int index) { current = index; }

// Each device has one stream, on which all work is done at once. So events have nothing to wait for.
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return Device(kCUDA, current); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};
static impl::DeviceGuardImplRegistrar guard(kCUDA, new Guard);

// A device's memory is host memory with the device's name on it.
struct Memory : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = alloc_cpu(bytes);
    return {data, data, &free_cpu, Device(kCUDA, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
static Memory memory;
static AllocatorRegisterer<kCUDA> allocator(&memory);

// FSDP frees and regains its gathered weights this way.
extern "C" void resize_storage(StorageImpl* storage, size_t bytes) {
  DeviceGuard on_its_device(storage->device());
  DataPtr fresh = memory.allocate(bytes);
  if (bytes && storage->data()) std::memcpy(fresh.get(), storage->data(), std::min(bytes, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(bytes);
}

namespace at {
struct EmulatedHooks : CUDAHooksInterface {
  EmulatedHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasCUDA() const override { return isAvailable(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void*) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
static RegistererCUDAHooksRegistry hooks(
    "CUDAHooks", CUDAHooksRegistry(), RegistererCUDAHooksRegistry::DefaultCreator<EmulatedHooks>);
}  // namespace at
