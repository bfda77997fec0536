// The parameters of a replica, which may change at any time after wrapping.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <memory>
#include <vector>

#include "replica/autograd.hpp"
#include "replica/model.hpp"

namespace lockstep::replica {

/// Of tensors.
using Addresses = ska::flat_hash_set<const void*>;

using Parameter = Subscription;

/// In the order of their names, which is the same on all ranks.
class Parameters {
 public:
  /// Takes the module's current parameters.
  void assign(const std::vector<Named>& named, const std::weak_ptr<Listener>& listener);
  /// Listens to a parameter that is about to become part of the module.
  void expect(const at::Tensor& tensor, const std::weak_ptr<Listener>& listener);
  /// Makes sure that every parameter is hooked.
  void arm() const;
  /// Notes that all ranks hold these parameters with equal values.
  void agree();

  size_t size() const { return current_.size(); }
  Parameter& operator[](size_t index) const { return *current_[index]; }
  const std::vector<std::shared_ptr<Parameter>>& all() const { return current_; }
  std::vector<Named> named() const;

  /// The first that is not the CPU, if there is one.
  c10::Device device() const;
  /// A hash of the names, shapes, dtypes and types of device. Throws for a parameter that cannot be
  /// kept in step.
  uint64_t structure() const;

 private:
  std::vector<std::shared_ptr<Parameter>> current_;
  uint64_t names_ = 0;
  // A parameter that is swapped out and back between two rounds stays known, and so is not fresh.
  std::vector<std::shared_ptr<Parameter>> agreed_;
  std::vector<std::shared_ptr<Parameter>> expected_;
};

}  // namespace lockstep::replica
