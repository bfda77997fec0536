// Keeping a module's copies in step.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <memory>
#include <torch/csrc/distributed/c10d/comm.hpp>
#include <vector>

#include "lockstep/group.hpp"
#include "lockstep/stats.hpp"

namespace torch::jit {
struct Module;
}

namespace lockstep {

namespace replica {
class Replica;
}

/// Whatever can be wrapped. It converts by itself, so you need not name it.
class ModuleRef {
 public:
  /// The module has to outlive its wrapper.
  ModuleRef(torch::nn::Module& module) : eager_(std::shared_ptr<void>(), &module) {}
  /// These three share the module with its wrapper.
  template <typename Impl>
  ModuleRef(std::shared_ptr<Impl> module) : eager_(std::move(module)) {}
  template <typename Impl>
  ModuleRef(const torch::nn::ModuleHolder<Impl>& module) : eager_(module.ptr()) {}
  ModuleRef(const torch::jit::Module& module);

 private:
  friend struct Access;

  std::shared_ptr<torch::nn::Module> eager_;
  std::shared_ptr<torch::jit::Module> script_;
};

/// Equal on all ranks.
struct ParallelOptions {
  /// The ranks that hold a copy. By default the world.
  std::optional<Group> group{};
  /// Compare the models, and give them rank 0's values, when wrapping.
  bool init_sync = true;
  /// Buffers take rank 0's values in every round.
  bool broadcast_buffers = true;
  /// The size of the buckets that leave early or go through a hook.
  std::optional<size_t> bucket_bytes{};
  /// The names of parameters and buffers that stay each rank's own.
  std::vector<std::string> ignored{};
};

/// Gets a bucket of this rank's gradients, and returns the flat tensor that is to replace them.
using CommHook = std::function<at::Tensor(const Group& group, c10d::GradBucket& bucket)>;

/// A hook that averages in a narrower dtype, such as torch::kHalf or torch::kBFloat16.
CommHook compress_hook(at::ScalarType dtype);

/// While this lives, every backward pass that reaches the module outside no_sync() ends with each
/// gradient the mean over ranks, in the same bits on all. Go on calling the module itself: forward
/// passes never communicate. Errors in backward name the line that wrapped the module.
class DistributedDataParallel {
 public:
  /// Every rank of the group has to wrap its models in the same order.
  [[nodiscard]] explicit DistributedDataParallel(const ModuleRef& module,
                                                 const ParallelOptions& options = {},
                                                 Site site = Site::current());

  /// Keeps gradients local, where they accumulate, until the end of its scope.
  class NoSync {
   public:
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync();

   private:
    friend DistributedDataParallel;
    explicit NoSync(std::shared_ptr<replica::Replica> replica);

    std::shared_ptr<replica::Replica> replica_;
    bool was_syncing_;
  };
  /// For accumulating, and for a backward pass that only some ranks make.
  [[nodiscard]] NoSync no_sync() const { return NoSync(replica_); }

  /// Calls optimizer.step(), and takes note of it. Optional: with it, a step on gradients that were
  /// never averaged is caught at once, a divergence is traced to unequal learning rates, and steps
  /// inside no_sync() and passing changes to the parameters, as in SAM, are known not to be one.
  void step(torch::optim::Optimizer& optimizer, Site site = Site::current()) const;

  /// Takes note of parameters that were added or replaced. The end of each backward pass does so
  /// too, so this is needed only if the next pass reaches none of the earlier ones.
  void refresh() const;
  /// Returns `output`, through which a backward pass now takes part in the round even if it reaches
  /// no parameter on this rank.
  at::Tensor track(at::Tensor output) const;

  /// Compares all parameters, and buffers if asked. Throws DivergenceError if any bit differs.
  /// Every rank has to call it.
  void verify(bool buffers = false, Site site = Site::current()) const;
  /// Does not communicate.
  Stats stats() const;
  /// Has `hook` average the gradients, bucket by bucket, as backward ends.
  void register_comm_hook(CommHook hook) const;
  /// The ranks that hold a copy.
  const Group& group() const { return group_; }

 private:
  friend struct Access;

  Group group_;
  std::shared_ptr<replica::Replica> replica_;
};

/// What takes part in join().
struct JoinOptions {
  /// In the order of their rounds. Each iteration of the loop makes one round for each.
  std::vector<std::reference_wrapper<const DistributedDataParallel>> models;
  /// These end with the state of a rank that ran longest, as the models do.
  std::vector<std::reference_wrapper<torch::optim::Optimizer>> optimizers{};
  /// Divide gradients by all ranks, or else by those that are still in their loop.
  bool divide_by_initial_world_size = true;
};

/// Runs `loop`, in which ranks may make different numbers of backward passes. A rank that has
/// finished takes part in the others' rounds with no gradient. The models need the same group.
void join(const JoinOptions& options, const std::function<void()>& loop,
          Site site = Site::current());

}  // namespace lockstep
