#include "replica/gradients.hpp"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include <bit>
#include <map>

#include "replica/batches.hpp"

namespace lockstep::replica {
namespace {

using watch::concat;

constexpr uint32_t kLayouts =
    Claim::row_major | Claim::column_major | Claim::channels_last | Claim::other_layout;

std::string describe_gradient(const at::Tensor& gradient) {
  if (!gradient.defined()) {
    return "no gradient";
  }
  return concat(
      comm::dtype_name(gradient.scalar_type()).text, ", ", gradient.layout(),
      gradient.is_sparse() ? concat(", ", gradient.sparse_dim(), " sparse dimensions") : "",
      gradient.requires_grad() ? ", with a graph" : "");
}

}  // namespace

Claim::Flag layout_of(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) {
    return Claim::row_major;
  }
  if (tensor.is_contiguous(at::MemoryFormat::ChannelsLast) ||
      tensor.is_contiguous(at::MemoryFormat::ChannelsLast3d)) {
    return Claim::channels_last;
  }
  return tensor.dim() == 2 && tensor.is_non_overlapping_and_dense() ? Claim::column_major
                                                                    : Claim::other_layout;
}

Claim Claim::of(const Parameter& parameter) {
  const at::Tensor& tensor = parameter.tensor();
  Claim claim{.flags = layout_of(tensor)};
  const auto set = [&](Flag flag, bool value) { claim.flags |= value ? uint32_t{flag} : 0U; };
  set(trainable, tensor.requires_grad());
  set(fresh, parameter.fresh);
  set(held_back, parameter.tap->held_back());
  if (const at::Tensor& gradient = tensor.grad(); gradient.defined()) {
    set(touched, parameter.tap->touched);
    claim.dtypes = uint64_t{1} << static_cast<int>(gradient.scalar_type());
    if (gradient.is_sparse() && !gradient.requires_grad()) {
      claim.flags |= sparse;
      claim.sparse_dims = 1U << gradient.sparse_dim();
    } else {
      claim.flags |= is_plain(gradient) && gradient.sizes() == tensor.sizes() ? dense : unsupported;
    }
  }
  return claim;
}

Claim::Flag Claim::layout() const {
  const uint32_t layouts = flags & kLayouts;
  return layouts == column_major || layouts == channels_last ? static_cast<Flag>(layouts)
                                                             : row_major;
}

at::ScalarType Claim::dtype(const at::Tensor& parameter) const {
  return dtypes == 0 ? parameter.scalar_type()
                     : static_cast<at::ScalarType>(std::countr_zero(dtypes));
}

uint64_t hash_claims(const std::vector<Claim>& claims) {
  watch::Hash hash;
  for (const Claim& claim : claims) {
    hash.add(uint64_t{claim.sparse_dims} << 32 | claim.flags, claim.dtypes);
  }
  return hash.value();
}

void merge_claims(Meeting& meeting, std::vector<Claim>& claims) {
  meeting.run([&](Collectives& ranks, Wait& call) {
    const shm::Bytes bytes(claims.data(), claims.size() * sizeof(Claim));
    ranks.all_reduce(call, bytes, bytes, {shm::Dtype::uint8, shm::ReduceOp::bit_or});
  });
}

void check_claims(Meeting& meeting, const Parameters& parameters,
                  const std::vector<Claim>& claims) {
  for (size_t index = 0; index < claims.size(); ++index) {
    const Claim& claim = claims[index];
    const bool alike = std::has_single_bit(claim.dtypes) &&
                       (!claim.only_sparse() || std::has_single_bit(claim.sparse_dims));
    if (claim.wanted() && (claim.has(Claim::unsupported) || !alike)) {
      const Parameter& parameter = parameters[index];
      watch::raise(
          {watch::Fault::mismatch,
           meeting.report(concat("the gradients of '", parameter.name, "' cannot be averaged."),
                          describe_gradient(parameter.tensor().grad()),
                          "They have to be of one dtype and shaped like the parameter, and either "
                          "dense, or sparse COO tensors made without create_graph.")});
    }
  }
}

DenseGradient::DenseGradient(const Parameter& parameter, const Claim& claim, Claim::Flag layout) {
  const at::Tensor& tensor = parameter.tensor();
  at::Tensor& gradient = tensor.mutable_grad();
  const auto like_parameter = [&] { return at::empty_like(tensor, claim.dtype(tensor)); };
  if (!gradient.defined()) {
    gradient = like_parameter().zero_();
  } else if (gradient.is_sparse()) {  // another rank's is dense
    gradient = like_parameter().zero_().add_(gradient);
  } else if (gradient.requires_grad()) {
    // A copy saves nothing for backward, so it can take the mean and keep this rank's graph.
    const at::AutoGradMode recording(true);
    gradient = gradient.clone();
  } else if ((parameter.tap->adopted && gradient.storage().use_count() > 1) ||
             (!gradient.is_contiguous() &&
              at::has_internal_overlap(gradient) == at::MemOverlap::Yes)) {
    gradient = like_parameter().copy_(gradient);
  }
  gradient_ = gradient;
  if (layout_of(gradient) != layout || gradient.is_conj() || gradient.is_neg()) {
    copy_ = layout == Claim::row_major ? at::empty(tensor.sizes(), gradient.options())
                                       : like_parameter();
    copy_.copy_(gradient);
  }
}

void DenseGradient::commit() const {
  if (copy_.defined()) {
    const comm::Unrecorded unrecorded;
    gradient_.copy_(copy_);
  }
}

at::Tensor sparse_gradient(const Parameter& parameter, const Claim& claim) {
  const at::Tensor& tensor = parameter.tensor();
  if (tensor.grad().defined()) {
    return tensor.grad();
  }
  const int64_t sparse_dim = std::countr_zero(claim.sparse_dims);
  return at::_sparse_coo_tensor_with_dims(
      sparse_dim, tensor.dim() - sparse_dim, tensor.sizes(),
      tensor.options().dtype(claim.dtype(tensor)).layout(at::kSparse));
}

// Dense gradients of one dtype are reduced as one string of bytes, right where they lie.
void average(Meeting& meeting, const Parameters& parameters, const std::vector<Claim>& claims,
             const std::vector<size_t>& indices, int divisor) {
  if (indices.empty()) {
    return;
  }
  std::vector<DenseGradient> dense;
  dense.reserve(indices.size());
  std::map<shm::Dtype, shm::Chain> chains;
  std::vector<at::Tensor> batched;
  std::vector<size_t> sparse;
  for (const size_t index : indices) {
    if (claims[index].only_sparse()) {
      sparse.push_back(index);
      continue;
    }
    const at::Tensor& tensor =
        dense.emplace_back(parameters[index], claims[index], claims[index].layout()).tensor();
    if (travels_in_batches(meeting, tensor)) {
      batched.push_back(in_memory_order(tensor));
    } else {
      chains[comm::kernel_dtype(tensor.scalar_type())].append(comm::bytes_of(tensor));
    }
  }
  average_in_batches(meeting, batched, divisor);
  meeting.run([&](Collectives& ranks, Wait& call) {
    for (const auto& [dtype, chain] : chains) {
      ranks.all_reduce(call, chain.bytes(), chain.bytes(), {dtype, shm::ReduceOp::sum, divisor});
    }
    for (const size_t index : sparse) {
      const at::Tensor share = sparse_gradient(parameters[index], claims[index]) / divisor;
      parameters[index].tensor().mutable_grad() = comm::ops::sum_sparse(ranks, call, share);
    }
  });
  std::ranges::for_each(dense, &DenseGradient::commit);
}

}  // namespace lockstep::replica
