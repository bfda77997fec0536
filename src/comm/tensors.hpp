// Tensors as bytes.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "comm/streams.hpp"
#include "shm/bytes.hpp"
#include "shm/kernels.hpp"
#include "watch/signature.hpp"

namespace lockstep::comm {

/// PyTorch's own name, such as "float32".
watch::Word dtype_name(at::ScalarType dtype);

/// Complex numbers count as pairs of reals. Throws for a dtype that has no arithmetic here.
shm::Dtype kernel_dtype(at::ScalarType dtype);

/// The memory of a tensor whose elements fill it without gaps.
inline shm::Bytes bytes_of(const at::Tensor& tensor) {
  return {tensor.data_ptr(), tensor.nbytes()};
}

/// Whether the tensor's own memory holds its values, in row-major order.
inline bool is_flat(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_quantized() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

/// Lets a collective write to any tensor, as if from outside PyTorch: to one that requires
/// gradients, or that was made in inference mode.
class Unrecorded {
  at::AutoDispatchBelowADInplaceOrView guard_;
};

/// A tensor's elements in the host's memory, in row-major order: its own if they lie so, or else a
/// copy. Copies from and to a device are made on the stream that is current at first, and waited
/// for.
class Flat {
 public:
  enum class Use : uint8_t { read, write, update };

  Flat(const at::Tensor& tensor, Use use, std::optional<at::ScalarType> dtype = std::nullopt);

  const at::Tensor& tensor() const { return copy_.defined() ? copy_ : original_; }
  shm::Bytes bytes() const {
    return use_ == Use::read
               ? shm::Bytes(const_cast<void*>(tensor().const_data_ptr()), tensor().nbytes())
               : bytes_of(tensor());
  }
  /// Brings the original up to date.
  void write_back() const;

 private:
  at::Tensor original_;
  at::Tensor copy_;
  Use use_;
  MaybeStream stream_;
};

class Flats {
 public:
  Flats(at::ArrayRef<at::Tensor> tensors, Flat::Use use,
        std::optional<at::ScalarType> dtype = std::nullopt);

  const std::vector<Flat>& each() const { return flats_; }
  const std::vector<shm::Bytes>& bytes() const { return bytes_; }
  void write_back() const;

 private:
  std::vector<Flat> flats_;
  std::vector<shm::Bytes> bytes_;
};

}  // namespace lockstep::comm
