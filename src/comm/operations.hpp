// Collectives on tensors and on small values, made of a channel's primitives. Each is the body of a
// call, or part of one. Arguments have been checked, and the signature covers their sizes.
#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "comm/channel.hpp"
#include "comm/tensors.hpp"

namespace lockstep::comm {

/// One of c10d's reduce ops, for one dtype.
class Reducer {
 public:
  /// Throws if the op does not apply to the dtype.
  Reducer(c10d::ReduceOp::RedOpType op, at::ScalarType dtype, int ranks);

  watch::Word name() const { return name_; }
  const shm::Reduction& reduction() const { return reduction_; }
  /// What the ranks exchange: integers are averaged as int64, where their sum has room.
  at::ScalarType working_dtype() const { return dtype_; }
  /// Whether the reduction alone gives the result.
  bool is_plain() const { return integer_divisor_ == 0; }
  /// Completes the result and writes it back.
  void finish(const Flat& result) const;

 private:
  watch::Word name_;
  int integer_divisor_;
  at::ScalarType dtype_;
  shm::Reduction reduction_;
};

namespace ops {

using shm::Collectives;
using Tensors = at::ArrayRef<at::Tensor>;

void broadcast(Collectives& ranks, Wait& call, const at::Tensor& tensor, int root);
/// Without `keep`, this rank's tensor stays as it is.
void all_reduce(Collectives& ranks, Wait& call, const at::Tensor& tensor, const Reducer& reducer,
                bool keep = true);
void all_reduce_coalesced(Collectives& ranks, Wait& call, Tensors tensors, const Reducer& reducer);
/// The coalesced sum of sparse COO tensors.
at::Tensor sum_sparse(Collectives& ranks, Wait& call, const at::Tensor& tensor);
void all_gather(Collectives& ranks, Wait& call, const at::Tensor& input, Tensors outputs);
void all_gather_single(Collectives& ranks, Wait& call, const at::Tensor& input,
                       const at::Tensor& output);
void reduce_scatter(Collectives& ranks, Wait& call, Tensors inputs, const at::Tensor& output,
                    const Reducer& reducer);
void reduce_scatter_single(Collectives& ranks, Wait& call, const at::Tensor& input,
                           const at::Tensor& output, const Reducer& reducer);
/// The list is empty except on the root.
void gather(Collectives& ranks, Wait& call, const at::Tensor& input, Tensors outputs, int root);
void scatter(Collectives& ranks, Wait& call, Tensors inputs, const at::Tensor& output, int root);

// The signature cannot cover these sizes, which only sender and receiver know. So the ranks first
// show each other all of them.
/// Takes numbers of elements. Returns both lists of every rank, end to end.
std::vector<int64_t> compare_splits(Collectives& ranks, Wait& call, const Circle& circle,
                                    at::IntArrayRef to_each, at::IntArrayRef from_each);
void all_to_all(Collectives& ranks, Wait& call, const Circle& circle, Tensors inputs,
                Tensors outputs);
/// The counts are of elements.
void all_to_all_single(Collectives& ranks, Wait& call, const Circle& circle,
                       const at::Tensor& input, at::IntArrayRef input_counts,
                       const at::Tensor& output, at::IntArrayRef output_counts);

/// `whole` in as many equal parts as there are ranks.
std::vector<shm::Bytes> split_evenly(const shm::Bytes& whole, const Collectives& ranks);

/// Every rank's values, of which all have the same number, in the order of ranks.
template <typename T>
std::vector<T> gather_values(Collectives& ranks, Wait& call, std::vector<T> own) {
  static_assert(std::is_trivially_copyable_v<T>);
  std::vector<T> all(own.size() * ranks.size());
  ranks.all_gather(call, {own.data(), own.size() * sizeof(T)},
                   split_evenly({all.data(), all.size() * sizeof(T)}, ranks));
  return all;
}

std::vector<std::string> gather_strings(Collectives& ranks, Wait& call, std::string own);

}  // namespace ops
}  // namespace lockstep::comm
