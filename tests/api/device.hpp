// A device made of the host's memory, for the code that only a GPU's tensors reach. As on a GPU,
// its addresses cannot be read from the host, and it has streams, events and pinned memory.
// Operations run on the CPU, at once, so it cannot show a missing wait between streams.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>
#include <torch/torch.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace lockstep::testing::device {

inline constexpr c10::DeviceType kType = c10::kPrivateUse1;
inline const c10::Device kDevice(kType, 0);
/// How often the host has waited for the device.
inline std::atomic<int> waits{0};
inline thread_local int inside_kernels = 0;

inline void* flipped(const void* address) {  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ (uintptr_t{1} << 62));
}

/// The same memory as a CPU tensor.
inline at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) {
    return tensor;
  }
  return at::from_blob(flipped(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       at::dtype(tensor.scalar_type()));
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = std::malloc(bytes + 1);
    return {flipped(memory), memory, &std::free, kDevice};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    std::memcpy(flipped(target), flipped(source), bytes);
  }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static inline thread_local c10::StreamId current = 0;
  static c10::Stream stream(c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, kDevice, id);
  }

  c10::DeviceType type() const override { return kType; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Stream getStream(c10::Device) const override { return stream(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return stream(1); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current, next.id()));
  }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetDefaultCPUAllocator(); }
};

inline at::Tensor transfer(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  waits += source.is_cpu() != target.is_cpu() && !non_blocking && inside_kernels == 0 ? 1 : 0;
  if (target.numel() > 0) {
    on_host(target).copy_(on_host(source));
  }
  return target;
}

/// PyTorch's own fallback, which also refuses to mix devices.
inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  waits += name == "aten::_local_scalar_dense" ? 1 : 0;
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    c10::IValue::HashAliasedIValues parts;
    argument.getSubValues(parts);
    for (const c10::IValue& part : parts) {
      TORCH_CHECK(!part.isTensor() || !part.toTensor().defined() || part.toTensor().dim() == 0 ||
                      !part.toTensor().is_cpu(),
                  name, " got a CPU tensor");
    }
  }
  ++inside_kernels;
  at::native::cpu_fallback(op, stack);
  --inside_kernels;
}

/// Call in a process of its own.
inline void install() {
  auto* allocator = new Allocator;
  c10::SetAllocator(kType, allocator);
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::register_privateuse1_backend("pretend");
  const auto library = [](const char* name) {
    return new torch::Library(torch::Library::IMPL, name, c10::DispatchKey::PrivateUse1, __FILE__,
                              __LINE__);
  };
  library("_")->fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  using Dtype = std::optional<at::ScalarType>;
  using Layout = std::optional<at::Layout>;
  using Device = std::optional<at::Device>;
  static constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
  torch::Library& aten = *library("aten");
  aten.impl("empty.memory_format", [](at::IntArrayRef shape, Dtype dtype, Layout, Device,
                                      std::optional<bool>, std::optional<at::MemoryFormat> format) {
    return at::Tensor(at::detail::empty_generic(shape, c10::GetAllocator(kType), kKeys,
                                                dtype.value_or(at::kFloat), format));
  });
  aten.impl("empty_strided", [](at::IntArrayRef shape, at::IntArrayRef strides, Dtype dtype, Layout,
                                Device, std::optional<bool>) {
    return at::Tensor(at::detail::empty_strided_generic(shape, strides, c10::GetAllocator(kType),
                                                        kKeys, dtype.value_or(at::kFloat)));
  });
  aten.impl("_has_compatible_shallow_copy_type",
            [](const at::Tensor&, const at::Tensor&) { return true; });
  aten.impl("_copy_from", &transfer);
  aten.impl("_copy_from_and_resize", [](const at::Tensor& source, const at::Tensor& target) {
    if (target.sizes() != source.sizes()) {
      target.set_data(at::empty(source.sizes(), target.options()));
    }
    return transfer(source, target, true);
  });
  aten.impl("as_strided", &at::native::as_strided_tensorimpl);
  aten.impl("view", &at::native::view);
  aten.impl("_reshape_alias", &at::native::_reshape_alias);
}

/// Gloo on the device's memory.
class Engine final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  explicit Engine(c10::intrusive_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  WorkPtr allreduce(std::vector<at::Tensor>& tensors,
                    const c10d::AllreduceOptions& options) override {
    if (stuck) {
      return c10::make_intrusive<Stuck>();
    }
    std::vector own = take(tensors);
    return ended(gloo_->allreduce(own, options));
  }
  WorkPtr broadcast(std::vector<at::Tensor>& tensors,
                    const c10d::BroadcastOptions& options) override {
    std::vector own = take(tensors);
    return ended(gloo_->broadcast(own, options));
  }
  void shutdown() override { ending = "shutdown"; }
  void abort() override { ending = "abort"; }

  bool stuck = false;
  std::atomic<int> on_side_stream{0};
  std::string ending;

 private:
  /// As a kernel whose peer has gone.
  struct Stuck final : c10d::Work {
    bool wait(std::chrono::milliseconds) override { return true; }
  };

  std::vector<at::Tensor> take(const std::vector<at::Tensor>& tensors) {
    TORCH_CHECK(tensors[0].device() == kDevice && tensors[0].is_contiguous());
    on_side_stream += static_cast<int>(Guard::current);
    return {on_host(tensors[0])};
  }
  static WorkPtr ended(WorkPtr work) {
    work->wait();
    return work;
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace lockstep::testing::device
