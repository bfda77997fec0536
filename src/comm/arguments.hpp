// Checks of one rank's own arguments. They throw before the call is made, so the group stays
// usable.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "comm/circle.hpp"
#include "watch/signature.hpp"

namespace lockstep::comm {

class Arguments {
 public:
  using Tensors = at::ArrayRef<at::Tensor>;

  Arguments(watch::Word operation, const Circle& circle)
      : signature{.operation = operation}, circle_(circle) {}

  /// c10d passes most arguments as lists of one.
  template <typename T>
  const T& only(const std::vector<T>& list) const {
    TORCH_CHECK_VALUE(list.size() == 1, name(), " takes one tensor or list per rank, not ",
                      list.size());
    return list.front();
  }

  // All tensors of a call must be on one device, and have one dtype, which goes into the signature.
  void inputs(Tensors tensors);
  void outputs(Tensors tensors);

  void one_per_rank(Tensors tensors) const;
  /// `whole` must have `factor` times the elements of `part`.
  void sized_like(const at::Tensor& whole, const at::Tensor& part, int64_t factor = 1) const;
  /// The root's list of a gather or scatter, each of whose tensors is sized like `own`.
  const std::vector<at::Tensor>& roots_list(const std::vector<std::vector<at::Tensor>>& lists,
                                            const at::Tensor& own) const;
  /// Pairs of tensors, each pair of its own dtype, in which the whole has a part for every rank.
  void wholes_and_parts(Tensors wholes, Tensors parts, bool writes_wholes);
  /// Puts the tensors' sizes into the signature.
  void sizes(Tensors tensors);
  /// Checks a member's rank, and puts it into the signature.
  int rank(watch::Word role, int64_t member);
  /// The number of elements for each rank, from the sizes of splits along the first dimension.
  std::vector<int64_t> counts(const at::Tensor& tensor, const std::vector<int64_t>& splits) const;

  watch::Signature signature;
  std::optional<c10::Device> device;

 private:
  std::string_view name() const { return signature.operation.text; }

  const Circle& circle_;
};

}  // namespace lockstep::comm
