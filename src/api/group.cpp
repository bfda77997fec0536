// The job and its groups. Collectives go through the backend that Python uses, so the two can meet.

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <numeric>

#include "api/access.hpp"
#include "api/summary.hpp"
#include "comm/backend.hpp"
#include "comm/direct.hpp"
#include "comm/start.hpp"
#include "lockstep/errors.hpp"
#include "watch/launcher.hpp"

namespace lockstep {
namespace {

using Tensors = std::vector<at::Tensor>;
using watch::CallSite;

struct World {
  std::mutex mutex;
  std::optional<Group> group;
  c10::intrusive_ptr<c10d::Store> store;
  int groups = 0;  // PyTorch names groups by counting them, and so do we
};

World& the_world() {
  static auto* const instance = new World;  // never destroyed: it is needed at exit
  return *instance;
}

comm::Place place_of(const InitOptions& options) {
  if (!options.rank && !options.size) {
    TORCH_CHECK_VALUE(!options.store && options.port == 0,
                      "lockstep::init() takes a store or a port only with `rank` and `size`");
    return comm::discover(comm::own_environment());
  }
  TORCH_CHECK_VALUE(options.rank >= 0 && options.rank < options.size,
                    "lockstep::init() needs both `rank` and `size`, with 0 <= rank < size");
  TORCH_CHECK_VALUE(
      options.store || options.size == 1 || (options.port > 0 && options.port < 65536),
      "lockstep::init() needs a store, or a port between 1 and 65535");
  return {*options.rank, *options.size, {}, {}, options.address, options.port};
}

void leave_at_exit() {
  const bool well = !std::current_exception();
  comm::Job::leave_all(well);
  if (const std::string summary = take_summary(); well && !summary.empty()) {
    std::cout.flush();
    std::cerr << "lockstep: " + summary + '\n';
  }
}

/// An uncaught error would abort every rank, each with the whole report and a core dump.
void leave_the_report_to_the_launcher() {
  static const std::terminate_handler previous = std::set_terminate([] {
    try {
      if (const std::exception_ptr uncaught = std::current_exception()) {
        std::rethrow_exception(uncaught);
      }
    } catch (const Error& error) {
      if (watch::launcher::will_print(error.what())) {
        std::cout.flush();
        std::fflush(nullptr);
        std::_Exit(1);
      }
    } catch (...) {  // NOLINT(bugprone-empty-catch): the previous handler tells of it
    }
    previous();
  });
}

template <typename Options>
Options blocking(Options options = {}) {
  options.asyncOp = false;
  return options;
}

}  // namespace

Group init(const InitOptions& options) {
  World& world = the_world();
  const std::scoped_lock lock(world.mutex);
  if (!world.group) {
    const comm::Place place = place_of(options);
    world.store = options.store ? options.store : comm::start(place, options.timeout);
    std::vector<int> ranks(place.size);
    std::iota(ranks.begin(), ranks.end(), 0);
    note_use(place.rank);
    const auto job = comm::Job::join(*comm::default_groups_store(world.store), place.rank,
                                     std::move(ranks), options.timeout);
    world.group = Access::group(job->new_group("0", {}, options.timeout));
    world.groups = 1;
    [[maybe_unused]] static const int registered = std::atexit(leave_at_exit);
    leave_the_report_to_the_launcher();
  }
  return *world.group;
}

Group world() {
  const std::scoped_lock lock(the_world().mutex);
  const std::optional<Group>& group = the_world().group;
  TORCH_CHECK(group, "There is no process group yet. Call lockstep::init() first.");
  return *group;
}

c10::intrusive_ptr<c10d::Store> store() {
  world();
  return the_world().store;
}

std::optional<Group> new_group(std::vector<int> ranks) {
  const Group all = world();
  std::ranges::sort(ranks);
  TORCH_CHECK_VALUE(!ranks.empty() && ranks.front() >= 0 && ranks.back() < all.size() &&
                        std::ranges::adjacent_find(ranks) == ranks.end(),
                    "new_group needs different ranks from 0 to ", all.size() - 1, ", and got ",
                    c10::ArrayRef<int>(ranks));
  const std::scoped_lock lock(the_world().mutex);
  const std::string name = std::to_string(the_world().groups++);
  if (!std::ranges::binary_search(ranks, all.rank())) {
    return std::nullopt;
  }
  const comm::Group& inner = *Access::inner(all);
  return Access::group(inner.circle().job->new_group(name, std::move(ranks), inner.timeout()));
}

c10::intrusive_ptr<c10d::Backend> new_gloo_backend(const Group& group, Site site) {
  group.barrier(site);
  const comm::Group& inner = *Access::inner(group);
  return comm::make_gloo(*store(),
                         watch::concat("gloo/", inner.circle().job->id(), '/', inner.circle().key,
                                       '/', inner.calls()->calls()),
                         group.rank(), group.size(), inner.timeout());
}

void shutdown() {
  const std::scoped_lock lock(the_world().mutex);
  if (const std::optional<Group> all = std::exchange(the_world().group, std::nullopt)) {
    Access::inner(*all)->circle().job->leave(true);
    the_world().store.reset();
  }
}

Group::Group(std::shared_ptr<comm::Group> group)
    : group_(std::move(group)), backend_(comm::make_bare_backend(group_)) {}

void Group::set_engine(c10::intrusive_ptr<c10d::Backend> engine, c10::DeviceType device) const {
  TORCH_CHECK_VALUE(engine, "set_engine got no backend");
  group_->set_engine({device, [engine = std::move(engine)] { return engine; }});
}

void Group::barrier(Site site) const {
  const CallSite here(site);
  backend_->barrier(blocking<c10d::BarrierOptions>());
}

void Group::broadcast(const at::Tensor& tensor, int root, Site site) const {
  const CallSite here(site);
  Tensors tensors{tensor};
  backend_->broadcast(tensors, blocking(c10d::BroadcastOptions{.rootRank = root}));
}

void Group::all_reduce(const at::Tensor& tensor, ReduceOp op, Site site) const {
  const CallSite here(site);
  if (!comm::all_reduce_directly(*group_, tensor, op)) {
    Tensors tensors{tensor};
    backend_->allreduce(tensors, blocking(c10d::AllreduceOptions{.reduceOp = op}));
  }
}

c10::intrusive_ptr<c10d::Work> Group::all_reduce_async(const at::Tensor& tensor, ReduceOp op,
                                                       Site site) const {
  const CallSite here(site);
  Tensors tensors{tensor};
  return backend_->allreduce(tensors, {.reduceOp = op});
}

void Group::reduce(const at::Tensor& tensor, int root, ReduceOp op, Site site) const {
  const CallSite here(site);
  Tensors tensors{tensor};
  backend_->reduce(tensors, blocking(c10d::ReduceOptions{.reduceOp = op, .rootRank = root}));
}

void Group::all_gather(at::Tensor output, at::Tensor input, Site site) const {
  const CallSite here(site);
  backend_->_allgather_base(output, input, blocking<c10d::AllgatherOptions>());
}

void Group::reduce_scatter(at::Tensor output, at::Tensor input, ReduceOp op, Site site) const {
  const CallSite here(site);
  backend_->_reduce_scatter_base(output, input,
                                 blocking(c10d::ReduceScatterOptions{.reduceOp = op}));
}

void Group::all_to_all(at::Tensor output, at::Tensor input, std::vector<int64_t> output_splits,
                       std::vector<int64_t> input_splits, Site site) const {
  const CallSite here(site);
  backend_->alltoall_base(output, input, output_splits, input_splits,
                          blocking<c10d::AllToAllOptions>());
}

void Group::send(const at::Tensor& tensor, int to, int tag, Site site) const {
  const CallSite here(site);
  Tensors tensors{tensor};
  backend_->send(tensors, to, tag)->wait();
}

void Group::recv(const at::Tensor& tensor, int from, int tag, Site site) const {
  const CallSite here(site);
  Tensors tensors{tensor};
  backend_->recv(tensors, from, tag)->wait();
}

}  // namespace lockstep
