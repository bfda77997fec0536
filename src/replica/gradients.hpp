// What each rank has for a parameter at the close of a round, and the averaging itself.
#pragma once

#include <vector>

#include "replica/meeting.hpp"
#include "replica/parameters.hpp"

namespace lockstep::replica {

/// All fields are sets of bits, so that the bitwise or over ranks says what any of them has.
struct Claim {
  enum Flag : uint16_t {
    touched = 1U << 0,    // a gradient has come since the last round, and is still there
    held_back = 1U << 1,  // by another wrapper's no_sync()
    trainable = 1U << 2,
    fresh = 1U << 3,
    dense = 1U << 4,
    sparse = 1U << 5,
    unsupported = 1U << 6,
    stale = 1U << 7,      // what left in an early bucket is not the final gradient
    irregular = 1U << 8,  // it did not come exactly once, as a dense tensor
    // How the parameter lies in memory.
    row_major = 1U << 9,
    column_major = 1U << 10,
    channels_last = 1U << 11,
    other_layout = 1U << 12,
  };

  static Claim of(const Parameter& parameter);

  bool has(Flag flag) const { return (flags & flag) != 0; }
  bool wanted() const { return has(touched) && !has(held_back); }
  bool only_sparse() const { return has(sparse) && !has(dense); }
  /// The layout in which all ranks exchange the gradient.
  Flag layout() const;
  at::ScalarType dtype(const at::Tensor& parameter) const;

  uint32_t flags = 0;
  uint32_t sparse_dims = 0;
  uint64_t dtypes = 0;
};

Claim::Flag layout_of(const at::Tensor& tensor);

uint64_t hash_claims(const std::vector<Claim>& claims);
/// Replaces each claim with the union of all ranks'.
void merge_claims(Meeting& meeting, std::vector<Claim>& claims);
/// Throws, on all ranks, if some wanted gradient cannot be averaged.
void check_claims(Meeting& meeting, const Parameters& parameters, const std::vector<Claim>& claims);

/// A parameter's dense gradient, made ready to be overwritten with the mean: zeros if there was
/// none, and in memory that is the gradient's alone.
class DenseGradient {
 public:
  DenseGradient(const Parameter& parameter, const Claim& claim, Claim::Flag layout);

  const at::Tensor& tensor() const { return copy_.defined() ? copy_ : gradient_; }
  /// Call when `tensor` holds the result.
  void commit() const;

 private:
  at::Tensor gradient_;
  at::Tensor copy_;  // if the gradient does not lie in the agreed layout
};

/// This rank's sparse gradient, or an empty one.
at::Tensor sparse_gradient(const Parameter& parameter, const Claim& claim);

/// Replaces the gradients at `indices` with their sum over ranks, divided by `divisor`.
void average(Meeting& meeting, const Parameters& parameters, const std::vector<Claim>& claims,
             const std::vector<size_t>& indices, int divisor);

}  // namespace lockstep::replica
