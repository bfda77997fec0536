#include "comm/tensors.hpp"

#include <ATen/ATen.h>

namespace lockstep::comm {

watch::Word dtype_name(at::ScalarType dtype) {
  static const auto names = [] {
    std::array<std::string, c10::NumScalarTypes> texts;
    for (size_t i = 0; i < texts.size(); ++i) {
      try {
        texts[i] = c10::getDtypeNames(static_cast<at::ScalarType>(i)).first;
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): not a dtype of tensors
      }
    }
    return new std::array(std::move(texts));  // never destroyed: helpers may outlive statics
  }();
  watch::Word word;
  word.text = (*names)[static_cast<size_t>(dtype)];
  word.hash = static_cast<uint64_t>(dtype) + 1;
  return word;
}

shm::Dtype kernel_dtype(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kBool: return shm::Dtype::boolean;
    case at::kChar: return shm::Dtype::int8;
    case at::kByte: return shm::Dtype::uint8;
    case at::kShort: return shm::Dtype::int16;
    case at::kUInt16: return shm::Dtype::uint16;
    case at::kInt: return shm::Dtype::int32;
    case at::kUInt32: return shm::Dtype::uint32;
    case at::kLong: return shm::Dtype::int64;
    case at::kUInt64: return shm::Dtype::uint64;
    case at::kHalf: return shm::Dtype::float16;
    case at::kBFloat16: return shm::Dtype::bfloat16;
    case at::kFloat: return shm::Dtype::float32;
    case at::kDouble: return shm::Dtype::float64;
    default:
      TORCH_CHECK_TYPE(false, "Lockstep cannot reduce ", dtype_name(dtype).text,
                       " tensors. Convert them to a wider dtype first.");
  }
}

Flat::Flat(const at::Tensor& tensor, Use use, std::optional<at::ScalarType> dtype)
    : original_(tensor), use_(use) {
  const at::ScalarType wanted = dtype.value_or(tensor.scalar_type());
  if (is_flat(tensor) && wanted == tensor.scalar_type()) [[likely]] {
    return;
  }
  const Unrecorded unrecorded;
  stream_ = current_stream(tensor.device());
  copy_ = at::empty(tensor.sizes(), at::dtype(wanted).pinned_memory(!tensor.is_cpu()));
  if (use != Use::write) {
    copy_.copy_(tensor);
  }
}

void Flat::write_back() const {
  if (copy_.defined()) {
    const Unrecorded unrecorded;
    const c10::OptionalStreamGuard on_stream(stream_);
    original_.copy_(copy_);
  }
}

Flats::Flats(at::ArrayRef<at::Tensor> tensors, Flat::Use use, std::optional<at::ScalarType> dtype) {
  flats_.reserve(tensors.size());
  bytes_.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    bytes_.push_back(flats_.emplace_back(tensor, use, dtype).bytes());
  }
}

void Flats::write_back() const {
  for (const Flat& flat : flats_) {
    flat.write_back();
  }
}

}  // namespace lockstep::comm
