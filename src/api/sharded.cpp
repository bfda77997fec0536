#include "lockstep/sharded.hpp"

#include "api/access.hpp"
#include "replica/shards.hpp"

namespace lockstep {
namespace {

namespace optim = torch::optim;

// Each optimizer's state for one parameter, as a list of its fields.
auto fields(optim::SGDParamState& s) { return std::tie(s.momentum_buffer()); }
auto fields(optim::AdagradParamState& s) { return std::tie(s.step(), s.sum()); }
auto fields(optim::RMSpropParamState& s) {
  return std::tie(s.step(), s.square_avg(), s.momentum_buffer(), s.grad_avg());
}
auto fields(auto& s) { return std::tie(s.step(), s.exp_avg(), s.exp_avg_sq(), s.max_exp_avg_sq()); }

template <typename Inner>
using StateOf = typename detail::Parts<Inner>::State;

template <typename Inner>
const StateOf<Inner>* state_of(const Inner& optimizer, const at::Tensor& parameter) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  return found == optimizer.state().end() ? nullptr
                                          : static_cast<StateOf<Inner>*>(found->second.get());
}

/// Gives `parameter` the state whose fields are `convert` of those of `source`, unless all of them
/// come out undefined. Without a source, `convert` gets undefined tensors.
template <typename Inner>
void convert_state(const StateOf<Inner>* source, Inner& target, const at::Tensor& parameter,
                   const std::function<at::Tensor(const at::Tensor&)>& convert) {
  auto state = std::make_unique<StateOf<Inner>>(source ? *source : StateOf<Inner>());
  bool any = false;
  const auto each = [&]<typename Field>(Field& field) {
    if constexpr (std::is_same_v<Field, at::Tensor>) {
      field = convert(field);
      any |= field.defined();
    } else if (const at::Tensor count =
                   convert(source ? at::scalar_tensor(field, at::kLong) : at::Tensor());
               count.defined()) {
      field = count.item<int64_t>();
    }
  };
  std::apply([&](auto&... field) { (each(field), ...); }, fields(*state));
  if (any) {
    target.state()[parameter.unsafeGetTensorImpl()] = std::move(state);
  }
}

/// Adding a group fills in options that look unset, so they are copied afterwards.
void copy_options(const optim::Optimizer& from, optim::Optimizer& to) {
  for (size_t index = 0; index < to.param_groups().size(); ++index) {
    to.param_groups()[index].set_options(from.param_groups()[index].options().clone());
  }
}

std::vector<at::Tensor> parameters_of(const optim::Optimizer& optimizer) {
  std::vector<at::Tensor> all;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    all.insert(all.end(), group.params().begin(), group.params().end());
  }
  return all;
}

}  // namespace

template <typename Inner>
ShardedOptimizer<Inner>::ShardedOptimizer(const DistributedDataParallel& model,
                                          const std::vector<optim::OptimizerParamGroup>& groups,
                                          const Options& options, Site site)
    : Optimizer(groups, std::make_unique<Options>(options)),
      site_(site),
      shards_(std::make_shared<replica::Shards>(Access::replica(model), true)) {
  deal_new_groups();
}

template <typename Inner>
void ShardedOptimizer<Inner>::deal_new_groups() {
  std::vector<optim::OptimizerParamGroup> own;
  for (size_t index = inner_ ? inner_->param_groups().size() : 0; index < param_groups_.size();
       ++index) {
    std::vector<at::Tensor> pieces = shards_->add(param_groups_[index].params());
    pieces_.insert(pieces_.end(), pieces.begin(), pieces.end());
    std::erase_if(pieces, [](const at::Tensor& piece) { return !piece.defined(); });
    own.emplace_back(std::move(pieces));
  }
  if (inner_) {
    for (const optim::OptimizerParamGroup& group : own) {
      inner_->add_param_group(group);
    }
  } else {
    inner_.emplace(own, static_cast<const Options&>(defaults()));
  }
  TORCH_CHECK(pieces_.size() == parameters_of(*this).size(),
              "A ShardedOptimizer takes further parameters only through add_param_group().");
}

template <typename Inner>
at::Tensor ShardedOptimizer<Inner>::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode recording(true);
    loss = closure();
  }
  const watch::CallSite here(site_);
  deal_new_groups();
  copy_options(*this, *inner_);
  std::vector<double> rates;
  rates.reserve(param_groups_.size());
  for (const optim::OptimizerParamGroup& group : param_groups_) {
    rates.push_back(group.options().get_lr());
  }
  shards_->step(rates, [&] { inner_->step(); });
  return loss;
}

template <typename Inner>
void ShardedOptimizer<Inner>::save(torch::serialize::OutputArchive& archive) const {
  const watch::CallSite here(site_);
  Inner whole(param_groups_, static_cast<const Options&>(defaults()));
  copy_options(*this, whole);
  const std::vector<at::Tensor> parameters = parameters_of(*this);
  for (size_t index = 0; index < pieces_.size(); ++index) {
    convert_state(state_of(*inner_, pieces_[index]), whole, parameters[index],
                  [&](const at::Tensor& own) { return shards_->assemble(index, own); });
  }
  whole.save(archive);
}

template <typename Inner>
void ShardedOptimizer<Inner>::load(torch::serialize::InputArchive& archive) {
  deal_new_groups();
  Inner whole(param_groups_, static_cast<const Options&>(defaults()));
  whole.load(archive);
  copy_options(whole, *this);
  inner_->state().clear();
  const std::vector<at::Tensor> parameters = parameters_of(*this);
  for (size_t index = 0; index < pieces_.size(); ++index) {
    if (pieces_[index].defined()) {
      convert_state(state_of(whole, parameters[index]), *inner_, pieces_[index],
                    [&](const at::Tensor& all) {
                      return all.defined() ? shards_->cut(index, all) : at::Tensor();
                    });
    }
  }
}

template class ShardedOptimizer<optim::SGD>;
template class ShardedOptimizer<optim::Adam>;
template class ShardedOptimizer<optim::AdamW>;
template class ShardedOptimizer<optim::Adagrad>;
template class ShardedOptimizer<optim::RMSprop>;

}  // namespace lockstep
