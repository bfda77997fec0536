// The sharded step: each rank updates its share of the parameters, and the results go to all.
//
// Gradients stay whole, so whatever looks at them between backward and the step, such as clipping,
// sees what it would without sharding. An inner optimizer of PyTorch's holds this rank's pieces:
// tensors that share the memory of some rows of a parameter.
#pragma once

#include <memory>
#include <vector>

#include "replica/replica.hpp"

namespace lockstep::replica {

/// The parameters are numbered in the order in which they were added.
class Shards {
 public:
  /// With `elementwise`, the optimizer treats each element alone, so that tensors may be cut.
  Shards(std::shared_ptr<Replica> replica, bool elementwise);

  /// Deals out a group of parameters, and returns this rank's piece of each, or an undefined
  /// tensor. One that the replica does not keep in step stays whole on every rank. Does not
  /// communicate.
  std::vector<at::Tensor> add(const std::vector<at::Tensor>& parameters);

  bool is_local(size_t index) const { return entries_.at(index).parts.empty(); }

  /// Communicates. Calls `update` while the pieces have their gradients, and shares the results.
  /// `rates` are the groups' learning rates.
  void step(const std::vector<double>& rates, const std::function<void()>& update);

  /// Communicates. Joins the ranks' tensors for one entry of a parameter's state. `own` is
  /// undefined on a rank that has none, and so is the result if no rank has.
  at::Tensor assemble(size_t index, const at::Tensor& own);
  /// This rank's part of such a tensor, in memory of its own. The rank must hold a piece.
  at::Tensor cut(size_t index, const at::Tensor& whole) const;

 private:
  struct Rows {
    int rank;
    int64_t first;
    int64_t count;
  };
  struct Entry {
    at::Tensor parameter;
    at::DimVector shape;
    std::vector<Rows> parts{};  // none if every rank updates it
    at::Tensor piece{};
  };

  void deal(Entry& entry, size_t target);
  /// Of a tensor shaped like the entry's parameter.
  static at::Tensor rows_of(const Entry& entry, const Rows& part, const at::Tensor& tensor);
  at::Tensor own_rows_of(const Entry& entry, const at::Tensor& tensor) const;
  Meeting meet(watch::Word occasion, const std::string& title) const;
  void compare(Meeting& meeting, const std::vector<double>& rates) const;
  void realias(const Entry& entry) const;
  void lend() const;
  void share(Meeting& meeting) const;

  std::shared_ptr<Replica> replica_;
  bool elementwise_;
  int rank_;
  std::vector<size_t> loads_;  // bytes, by rank
  std::vector<Entry> entries_;
};

}  // namespace lockstep::replica
