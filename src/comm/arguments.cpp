#include "comm/arguments.hpp"

#include <ATen/MemoryOverlap.h>
#include <c10/util/accumulate.h>

#include "comm/tensors.hpp"
#include "watch/hash.hpp"

namespace lockstep::comm {

void Arguments::inputs(Tensors tensors) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(!tensor.is_meta(), name(), " cannot take meta tensors, which have no values");
    TORCH_CHECK_VALUE(device.value_or(tensor.device()) == tensor.device(), name(),
                      " needs tensors on one device, and got ", *device, " and ", tensor.device());
    device = tensor.device();
    TORCH_CHECK_VALUE(
        tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(), name(),
        " takes plain dense tensors only");
    const watch::Word dtype = dtype_name(tensor.scalar_type());
    TORCH_CHECK_VALUE(signature.dtype.hash == 0 || signature.dtype.hash == dtype.hash, name(),
                      " needs tensors of one dtype, and got ", signature.dtype.text, " and ",
                      dtype.text);
    signature.dtype = dtype;
  }
}

void Arguments::outputs(Tensors tensors) {
  inputs(tensors);
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(
        tensor.is_contiguous() || at::has_internal_overlap(tensor) != at::MemOverlap::Yes, name(),
        " cannot write to an expanded tensor, whose elements share memory. Clone it first.");
  }
}

void Arguments::one_per_rank(Tensors tensors) const {
  TORCH_CHECK_VALUE(std::ssize(tensors) == circle_.size(), name(), " needs a list of ",
                    circle_.size(), " tensors, one for each rank, and got ", tensors.size());
}

void Arguments::sized_like(const at::Tensor& whole, const at::Tensor& part, int64_t factor) const {
  TORCH_CHECK_VALUE(whole.numel() == factor * part.numel(), name(), " needs a tensor of ",
                    factor * part.numel(), " elements to go with one of shape ", part.sizes(),
                    ", and got shape ", whole.sizes());
}

const std::vector<at::Tensor>& Arguments::roots_list(
    const std::vector<std::vector<at::Tensor>>& lists, const at::Tensor& own) const {
  one_per_rank(only(lists));
  for (const at::Tensor& tensor : lists.front()) {
    sized_like(tensor, own);
  }
  return lists.front();
}

void Arguments::wholes_and_parts(Tensors wholes, Tensors parts, bool writes_wholes) {
  TORCH_CHECK_VALUE(wholes.size() == parts.size(), name(), " needs as many outputs as inputs");
  sizes(parts);
  for (size_t i = 0; i < parts.size(); ++i) {
    signature.dtype = {};
    inputs(writes_wholes ? parts[i] : wholes[i]);
    outputs(writes_wholes ? wholes[i] : parts[i]);
    sized_like(wholes[i], parts[i], circle_.size());
    signature.detail = watch::Hash(signature.detail, signature.dtype.hash).value();
  }
}

void Arguments::sizes(Tensors tensors) {
  TORCH_CHECK_VALUE(!tensors.empty(), name(), " needs at least one tensor");
  const int64_t first = tensors.front().numel();
  signature.detail = tensors.size();
  if (std::ranges::all_of(tensors, [&](const at::Tensor& t) { return t.numel() == first; })) {
    signature.count = first;
    return;
  }
  for (const at::Tensor& tensor : tensors) {
    signature.sizes.push_back(tensor.numel());
  }
}

int Arguments::rank(watch::Word role, int64_t member) {
  TORCH_CHECK_VALUE(member >= 0 && member < circle_.size(), name(), " got ", role.text, '=', member,
                    ", but the group's ranks are 0 to ", circle_.size() - 1);
  signature.role = role;
  signature.rank = circle_.global_rank(static_cast<int>(member));
  return static_cast<int>(member);
}

std::vector<int64_t> Arguments::counts(const at::Tensor& tensor,
                                       const std::vector<int64_t>& splits) const {
  TORCH_CHECK_VALUE(tensor.dim() > 0, name(), " cannot split a tensor without dimensions");
  const int64_t rows = tensor.size(0);
  std::vector<int64_t> counts =
      splits.empty() ? std::vector(circle_.size(), rows / circle_.size()) : splits;
  TORCH_CHECK_VALUE(std::ssize(counts) == circle_.size() && std::ranges::min(counts) >= 0 &&
                        c10::sum_integers(counts) == rows,
                    name(), " cannot split ", rows, " rows among ", circle_.size(), " ranks as ",
                    at::IntArrayRef(counts));
  for (int64_t& count : counts) {
    count *= c10::multiply_integers(tensor.sizes().slice(1));
  }
  return counts;
}

}  // namespace lockstep::comm
