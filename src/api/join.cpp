// Uneven inputs. Before each round of the first model, the ranks say who is still in its loop.

#include <c10/util/ScopeExit.h>
#include <torch/serialize.h>

#include <sstream>

#include "api/access.hpp"
#include "api/native_model.hpp"

namespace lockstep {
namespace {

using replica::Meeting;

bool anyone_active(comm::Group& group, bool active) {
  Meeting meeting(group, "roll call", 0, "the next iteration inside join()");
  return std::ranges::max(meeting.gather(active ? 1 : 0)) == 1;
}

std::optional<c10::Device> device_of(const torch::optim::Optimizer& optimizer) {
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    if (!group.params().empty()) {
      return group.params().front().device();
    }
  }
  return std::nullopt;
}

/// A rank that missed steps has other momentum, and would diverge in the next epoch.
void align_optimizers(comm::Group& group, const JoinOptions& options, int root, bool last) {
  Meeting meeting(group, "join", options.optimizers.size(), "the end of join() for the optimizers");
  for (torch::optim::Optimizer& optimizer : options.optimizers) {
    std::stringstream state;
    if (meeting.rank() == root) {
      torch::save(optimizer, state);
    }
    state.str(meeting.gather(state.str())[root]);
    if (!last) {
      optimizer.state().clear();
      torch::load(optimizer, state, device_of(optimizer));
    }
  }
}

}  // namespace

void join(const JoinOptions& options, const std::function<void()>& loop, Site site) {
  TORCH_CHECK_VALUE(!options.models.empty(), "join() needs at least one model");
  comm::Group& group = *Access::inner(options.models.front().get().group());
  for (const DistributedDataParallel& model : options.models) {
    TORCH_CHECK_VALUE(Access::inner(model.group()).get() == &group,
                      "the models of one join() need the same group");
    Access::replica(model)->begin_join(options.divide_by_initial_world_size);
  }
  auto& first = static_cast<NativeModel&>(Access::replica(options.models.front())->model());
  {
    first.on_round = [&] {
      const watch::CallSite here(site);
      anyone_active(group, true);
    };
    const auto undo = c10::make_scope_exit([&] { first.on_round = nullptr; });
    loop();
  }
  const watch::CallSite here(site);
  bool last = true;
  for (; anyone_active(group, false); last = false) {
    for (const DistributedDataParallel& model : options.models) {
      Access::replica(model)->shadow_round();
    }
  }
  std::optional<int> root;
  for (const DistributedDataParallel& model : options.models) {
    root = Access::replica(model)->end_join(last);
  }
  if (root) {
    align_optimizers(group, options, *root, last);
  }
}

}  // namespace lockstep
