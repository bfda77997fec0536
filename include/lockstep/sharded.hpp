// An optimizer whose work and state are divided among the ranks.
#pragma once

#include <torch/optim.h>

#include "lockstep/parallel.hpp"

namespace lockstep {

namespace replica {
class Shards;
}

namespace detail {

template <typename OptionsType, typename StateType>
struct PartsAre {
  using Options = OptionsType;
  using State = StateType;
};

namespace optim = torch::optim;
template <typename Inner>
struct Parts;
template <>
struct Parts<optim::SGD> : PartsAre<optim::SGDOptions, optim::SGDParamState> {};
template <>
struct Parts<optim::Adam> : PartsAre<optim::AdamOptions, optim::AdamParamState> {};
template <>
struct Parts<optim::AdamW> : PartsAre<optim::AdamWOptions, optim::AdamWParamState> {};
template <>
struct Parts<optim::Adagrad> : PartsAre<optim::AdagradOptions, optim::AdagradParamState> {};
template <>
struct Parts<optim::RMSprop> : PartsAre<optim::RMSpropOptions, optim::RMSpropParamState> {};

}  // namespace detail

/// Takes the place of `Inner`, with the same results. Each rank updates a share of the parameters
/// and keeps the state for that share alone. Gradients stay whole, so clipping works as ever.
/// `Inner` is torch::optim's SGD, Adam, AdamW, Adagrad or RMSprop.
template <typename Inner>
class ShardedOptimizer final : public torch::optim::Optimizer {
 public:
  using Options = typename detail::Parts<Inner>::Options;

  /// Every rank has to pass the same parameters. Those that `model` does not keep in step are
  /// updated by each rank for itself. Errors in a step name the line of this call.
  ShardedOptimizer(const DistributedDataParallel& model,
                   const std::vector<torch::optim::OptimizerParamGroup>& groups,
                   const Options& options, Site site = Site::current());
  /// The same for a single group.
  ShardedOptimizer(const DistributedDataParallel& model, std::vector<at::Tensor> parameters,
                   const Options& options, Site site = Site::current())
      : ShardedOptimizer(model, {torch::optim::OptimizerParamGroup(std::move(parameters))}, options,
                         site) {}

  /// Every rank has to call it. Throws DivergenceError if the learning rates differ.
  at::Tensor step(LossClosure closure = nullptr) override;
  /// Writes the whole state as `Inner` would. Every rank has to call it, as in torch::save.
  void save(torch::serialize::OutputArchive& archive) const override;
  /// Reads what this class, on any number of ranks, or `Inner` has saved. Does not communicate.
  void load(torch::serialize::InputArchive& archive) override;

 private:
  void deal_new_groups();

  Site site_;
  std::shared_ptr<replica::Shards> shards_;
  std::vector<at::Tensor> pieces_;
  std::optional<Inner> inner_;
};

}  // namespace lockstep
