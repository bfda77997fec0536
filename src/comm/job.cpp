#include "comm/job.hpp"

#include <numeric>

#include "comm/group.hpp"
#include "comm/rendezvous.hpp"
#include "watch/hash.hpp"
#include "watch/settings.hpp"
#include "watch/text.hpp"

namespace lockstep::comm {

namespace {

using watch::concat;

struct Jobs {
  std::mutex mutex;
  std::vector<std::weak_ptr<Job>> all;
};

Jobs& jobs() {
  static Jobs instance;
  return instance;
}

}  // namespace

std::shared_ptr<Job> Job::join(c10d::Store& store, int rank, std::vector<int> global_ranks,
                               watch::Timeout timeout) {
  auto job = shm::make_process_local<Job>(store, rank, std::move(global_ranks), timeout);
  const std::scoped_lock lock(jobs().mutex);
  std::erase_if(jobs().all, [](const auto& known) { return known.expired(); });
  jobs().all.push_back(job);
  return job;
}

Job::Job(c10d::Store& store, int rank, std::vector<int> global_ranks, watch::Timeout timeout)
    : sent_to_(global_ranks.size()) {
  const auto size = static_cast<int>(global_ranks.size());
  Rendezvous rendezvous(store, rank, std::move(global_ranks), timeout);
  const std::vector<watch::Member>& members = rendezvous.members();
  id_ = rendezvous.prefix();
  arena_ = rendezvous.arena();
  if (std::ranges::max(members, {}, &watch::Member::host).host > 0) {
    engine_ = connect_gloo(store, rendezvous.prefix() + "data", rank, size, timeout);
    gossip_ = std::make_unique<Gossip>(
        connect_gloo(store, rendezvous.prefix() + "watch", rank, size, timeout), *engine_, members,
        members[rank].host);
  }
  watch_ = std::make_unique<watch::Watch>(members, rank, arena_, gossip_.get());
  rendezvous.finish();
  // The engine's threads need cores too.
  const bool crowded = watch_->crowded() || engine_ || watch::setting("LOCKSTEP_CROWDED") == "1";
  patience_ = crowded ? shm::Patience::crowded() : shm::Patience::roomy();
  if (gossip_) {
    gossip_->listen(std::bind_front(&watch::Watch::deliver, watch_.get()));
  }
}

Job::~Job() { leave(false); }

std::unique_ptr<Request> Job::send(int rank, int tag, std::span<const std::byte> data) {
  sent_to_[rank].store(true, std::memory_order_relaxed);
  return engine_->send(rank, tag, data);
}

std::vector<std::shared_ptr<Group>> Job::open_groups() {
  std::vector<std::shared_ptr<Group>> open;
  const std::scoped_lock lock(mutex_);
  for (const std::weak_ptr<Group>& known : groups_) {
    if (std::shared_ptr<Group> group = known.lock(); group && !group->closed()) {
      open.push_back(std::move(group));
    }
  }
  groups_.assign(open.begin(), open.end());
  return open;
}

std::shared_ptr<Group> Job::new_group(const std::string& name, std::vector<int> ranks,
                                      watch::Timeout timeout) {
  watch_->check();
  if (open_groups().size() >= kMaxGroups) {
    throw std::runtime_error(
        concat("a rank can be in at most ", kMaxGroups,
               " process groups at once: destroy those that it no longer needs"));
  }
  const std::vector<watch::Member>& members = watch_->members();
  std::string title = "the default group";
  if (ranks.empty()) {
    ranks.resize(members.size());
    std::iota(ranks.begin(), ranks.end(), 0);
  } else {
    std::vector<int> global_ranks = ranks;
    for (int& rank : global_ranks) {
      rank = members.at(rank).global_rank;
    }
    title = concat("group ", name.substr(0, 8), " (", watch::name_ranks(global_ranks), ')');
  }
  const std::scoped_lock lock(mutex_);
  watch::Hash key(name, ranks);
  key.add(uses_[key.value()]++);
  auto group = shm::make_process_local<Group>(
      name, Circle(shared_from_this(), key.value(), std::move(title), std::move(ranks)), timeout);
  groups_.push_back(group);
  return group;
}

std::shared_ptr<Group> Job::find_group(const std::string& name) {
  const std::vector<std::shared_ptr<Group>> open = open_groups();
  const auto found = std::ranges::find(open, name, &Group::name);
  return found == open.end() ? nullptr : *found;
}

void Job::leave_all(bool drain) {
  std::unique_lock lock(jobs().mutex);
  const std::vector<std::weak_ptr<Job>> all = jobs().all;
  lock.unlock();
  for (const std::weak_ptr<Job>& known : all) {
    if (const std::shared_ptr<Job> job = known.lock();
        job && job->fork_depth_ == shm::fork_depth()) {
      job->leave(drain);
      job->helpers_.drain(std::chrono::seconds(2));
    }
  }
}

void Job::leave(bool drain) {
  if (fork_depth_ != shm::fork_depth() || left_) {
    return;
  }
  const std::vector<std::shared_ptr<Group>> groups = open_groups();
  for (const std::shared_ptr<Group>& group : groups) {
    if (drain) {
      group->drain();
    }
  }
  if (left_.exchange(true)) {
    return;
  }
  std::vector<int> partners;
  for (int rank = 0; std::cmp_less(rank, sent_to_.size()); ++rank) {
    if (sent_to_[rank]) {
      partners.push_back(rank);
    }
  }
  if (gossip_ && watch_->healthy()) {
    gossip_->flush(partners);
  }
  watch_->leave();
  for (const std::shared_ptr<Group>& group : groups) {
    group->close();
  }
  if (gossip_) {
    gossip_->stop();
    engine_->sever();
  }
  watch_->stop();
}

}  // namespace lockstep::comm
