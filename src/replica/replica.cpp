// A replica's life outside its rounds, which are in round.cpp.

#include "replica/replica.hpp"

#include "replica/batches.hpp"

namespace lockstep::replica {
namespace {

using watch::concat;

/// Small enough to get going early in backward, and large enough to hide a network's latency.
constexpr size_t kEarlyBucket = size_t{4} << 20;

struct Roll {
  std::mutex mutex;
  std::vector<std::weak_ptr<Replica>> replicas;
  uint64_t created = 0;
};

Roll& roll() {
  static Roll* const instance =
      new Roll;  // never destroyed: autograd's threads may outlive statics
  return *instance;
}

}  // namespace

Replica::Replica(std::unique_ptr<Model> model, Options options, Identity identity)
    : model_(std::move(model)), options_(std::move(options)), identity_(identity) {
  options_.name = watch::printable(options_.name);
  if (identity.number > 1) {
    options_.name += concat(" (model ", identity.number, ')');
  }
  if (identity.copies > 0) {
    options_.name = "a copy of " + options_.name;
  }
}

std::shared_ptr<Replica> Replica::create(std::unique_ptr<Model> model, Options options,
                                         Identity identity) {
  std::shared_ptr<Replica> replica(new Replica(std::move(model), std::move(options), identity));
  replica->rescan();
  replica->parameters_.agree();
  replica->adopt_thread();
  for (const std::shared_ptr<Replica>& earlier : all()) {
    if (earlier->model_->identity() == replica->model_->identity()) {
      earlier->retired_ = true;
    }
  }
  const std::scoped_lock lock(roll().mutex);
  std::erase_if(roll().replicas, [](const auto& known) { return known.expired(); });
  roll().replicas.push_back(replica);
  replica->order_ = roll().created++;
  return replica;
}

std::vector<std::shared_ptr<Replica>> Replica::all() {
  std::vector<std::shared_ptr<Replica>> replicas;
  {
    const std::scoped_lock lock(roll().mutex);
    std::ranges::transform(roll().replicas, std::back_inserter(replicas),
                           &std::weak_ptr<Replica>::lock);
  }
  std::erase_if(replicas, [](const auto& replica) { return !replica || replica->retired_; });
  return replicas;
}

void Replica::rescan() {
  if (std::optional<Contents> contents = model_->rescan()) {
    parameters_.assign(contents->parameters, weak_from_this());
    buffers_.assign(std::move(contents->buffers));
    const std::scoped_lock lock(notes_mutex_);
    addresses_.clear();
    for (const Named& parameter : contents->parameters) {
      addresses_.push_back(parameter.tensor.unsafeGetTensorImpl());
    }
  } else {
    parameters_.arm();
  }
}

void Replica::adopt_thread() const {
  if (!parameters_.device().is_cpu()) {
    keep_backward_on_this_thread();
  }
}

bool Replica::retired() {
  if (retired_ && !detached_) {
    retired_ = std::ranges::any_of(
        all(), [&](const auto& other) { return other->model_->identity() == model_->identity(); });
  }
  return retired_;
}

void Replica::refresh() {
  // Another thread may be in a round, for long. That round rescans for itself.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    return;
  }
  retired();
  rescan();
  adopt_thread();
  if (buffers_.behind()) {
    buffers_.catch_up(!model_->training());
  }
}

void Replica::expect(const at::Tensor& parameter) {
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    parameters_.expect(parameter, weak_from_this());
  }
}

void Replica::set_comm_hook(std::shared_ptr<c10d::CommHookInterface> hook) {
  TORCH_CHECK(!hook_, "register_comm_hook can only be called once on a model.");
  hook_ = std::move(hook);
}

void Replica::forget_group() {
  const std::scoped_lock lock(mutex_);
  early_.reset();
  group_.reset();
}

Meeting Replica::meet(watch::Word occasion, const std::string& title) {
  const bool first = !group_ || group_->closed();
  if (first) {
    group_ = model_->group();
  }
  Meeting meeting(*group_, occasion, watch::Hash(identity_.number, identity_.copies).value(),
                  concat(title, ' ', options_.name));
  if (first) {
    choose_early_buckets(meeting);
  }
  return meeting;
}

void Replica::choose_early_buckets(const Meeting& meeting) {
  early_.reset();
  const c10::Device device = parameters_.device();
  comm::DeviceEngine* engine = group_->engine_for(device);
  const auto emplace = [&](size_t usual) {
    early_.emplace(options_.buckets_or(usual), options_.name, engine);
  };
  if (engine == nullptr) {
    if (device.is_cpu() && group_->circle().spans_hosts()) {
      emplace(kEarlyBucket);
    }
    return;
  }
  // An earlier model may have been collected on only some ranks yet.
  const bool willing =
      engine->takes_a_sender() && std::ranges::any_of(parameters_.all(), [](const auto& parameter) {
        return parameter->tensor().requires_grad();
      });
  if (Meeting(meeting).gather(willing ? 1 : 0) == std::vector(meeting.size(), 1)) {
    emplace(kUsualBucket);
    early_->become_sender([weak = weak_from_this()] {
      const std::shared_ptr<Replica> self = weak.lock();
      if (!self || self->in_hook_) {
        return false;
      }
      const std::scoped_lock lock(self->mutex_);
      return self->early_ && self->early_->give_way();
    });
  }
}

Meeting Replica::meet_for(watch::Word occasion, const std::string& title) {
  const std::scoped_lock lock(mutex_);
  return meet(occasion, title);
}

bool Replica::compare_structure(Meeting& meeting) {
  rescan();
  using Hashes = std::array<uint64_t, 2>;
  const std::vector<Hashes> all =
      meeting.gather(Hashes{parameters_.structure(), buffers_.structure()});
  if (!unanimous(all, [](const Hashes& hashes) { return hashes[0]; })) {
    refuse_different_models(meeting, parameters_);
  }
  return unanimous(all, std::identity());
}

void Replica::align(bool buffers) {
  const std::scoped_lock lock(mutex_);
  Meeting meeting = meet("wrapping", "the wrapping of");
  take_values(meeting, 0, buffers);
}

void Replica::begin_join(bool divide_by_all) {
  divide_by_all_ = divide_by_all;
  const std::scoped_lock lock(roll().mutex);
  order_ = roll().created++;
}

std::optional<int> Replica::end_join(bool last) {
  const std::scoped_lock lock(mutex_);
  const at::NoGradGuard no_grad;
  some_have_joined_ = false;
  Meeting meeting = meet("join", "the end of join() for");
  const std::vector<int> lasts = meeting.gather(last ? meeting.rank() : -1);
  const int root = std::max(0, std::ranges::max(lasts));
  take_values(meeting, root, options_.sync_buffers);

  // A rank that has joined still holds the last round's gradients, which the others may have
  // cleared. They must not count towards the next round.
  std::vector<uint8_t> cleared;
  for (const auto& parameter : parameters_.all()) {
    const at::Tensor& gradient = parameter->tensor().grad();
    cleared.push_back(
        meeting.rank() == root &&
                (!gradient.defined() ||
                 !(gradient.is_sparse() ? gradient._values() : gradient).any().item<bool>())
            ? 1
            : 0);
  }
  meeting.run([&](Collectives& ranks, Wait& call) {
    ranks.broadcast(call, {cleared.data(), cleared.size()}, root);
  });
  for (size_t index = 0; index < cleared.size(); ++index) {
    if (!last && cleared[index] != 0) {
      parameters_[index].tensor().mutable_grad().reset();
    }
  }
  return std::ranges::min(lasts) < 0 ? std::optional(root) : std::nullopt;
}

void Replica::take_values(Meeting& meeting, int root, bool buffers) {
  const at::NoGradGuard no_grad;
  const bool same_buffers = compare_structure(meeting);
  std::vector<at::Tensor> tensors;
  for (const auto& parameter : parameters_.all()) {
    tensors.push_back(parameter->tensor());
  }
  if (buffers) {
    for (const Named* buffer : buffers_.common(meeting, same_buffers)) {
      tensors.push_back(buffer->tensor);
    }
  }
  follow(meeting, tensors, root);
  parameters_.agree();
  fingerprint_.reset(stats_.rounds);
  note_verified();
  last_met_ = shm::Clock::now();
}

void Replica::note_verified() {
  const std::scoped_lock lock(notes_mutex_);
  stats_.verified_round = fingerprint_.verified();
  stats_.comparing = fingerprint_.active();
}

void Replica::compare_in_full(const std::string& title, bool buffers, bool routine) {
  Meeting meeting = meet(routine ? watch::Word("optimizer step") : "comparison", title);
  const bool same_buffers = compare_structure(meeting);
  fingerprint_.verify(
      meeting, parameters_,
      buffers ? buffers_.common(meeting, same_buffers) : std::vector<const Named*>(), stats_.rounds,
      routine);
  note_verified();
}

void Replica::verify(bool buffers) {
  const std::scoped_lock lock(mutex_);
  const at::NoGradGuard no_grad;
  buffers_.catch_up(buffers);
  compare_in_full("verify() of", buffers, false);
}

std::vector<std::shared_ptr<Replica>> Replica::after_step_of_all(const Addresses& stepped,
                                                                 const std::vector<double>& rates) {
  std::vector<std::shared_ptr<Replica>> replicas = all();
  std::erase_if(replicas, [&](const auto& each) { return !each->after_step(stepped, rates); });
  return replicas;
}

bool Replica::after_step(const Addresses& stepped, std::vector<double> rates) {
  // Another model's step must not wait for this one's round, and nor must one inside its hook.
  std::unique_lock notes(notes_mutex_);
  const auto first =
      std::ranges::find_if(addresses_, [&](const void* each) { return stepped.count(each); });
  if (in_hook_ || first == addresses_.end()) {
    return false;
  }
  const auto optimizer = static_cast<size_t>(first - addresses_.begin());
  notes.unlock();
  const std::scoped_lock lock(mutex_);
  const at::NoGradGuard no_grad;
  const bool unaveraged = has_unaveraged(stepped);
  const auto held_back = [&](const auto& each) {
    return each->tap->held_back() && stepped.count(each->tensor().unsafeGetTensorImpl());
  };
  if (unaveraged && (!syncing_ || std::ranges::any_of(parameters_.all(), held_back))) {
    fingerprint_.exempt();
  } else if (unaveraged && fingerprint_.active()) {
    fingerprint_.suspect(Fingerprint::Cause::unaveraged_step);
    compare_in_full("the comparison after an optimizer step on unaveraged gradients of", false,
                    true);
  } else if (syncing_ && !some_have_joined_ && fingerprint_.active() &&
             streak_.after_step(stats_.rounds + comm::bulk_calls, parameters_, stepped, rates)) {
    fingerprint_.suspect(Fingerprint::Cause::no_round);
    compare_in_full("the comparison after optimizer steps without a round of", false, true);
  }
  fingerprint_.after_step(parameters_, stats_.rounds, optimizer, std::move(rates));
  note_verified();
  return true;
}

bool Replica::has_unaveraged(const Addresses& parameters) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(parameters_.all(), [&](const auto& each) {
    return each->tap->touched && each->tensor().grad().defined() &&
           parameters.count(each->tensor().unsafeGetTensorImpl());
  });
}

Addresses Replica::addresses() {
  const std::scoped_lock lock(notes_mutex_);
  return {addresses_.begin(), addresses_.end()};
}

Stats Replica::stats() {
  const std::scoped_lock lock(notes_mutex_);
  Stats stats = stats_;
  for (const std::weak_ptr<Parameter>& unused : unused_) {
    if (const auto parameter = unused.lock()) {
      stats.unused_parameters.push_back(parameter->name);
    }
  }
  return stats;
}

}  // namespace lockstep::replica
