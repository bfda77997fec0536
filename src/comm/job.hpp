// This process's part in a job: what all of its process groups share.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "comm/engine.hpp"
#include "comm/gossip.hpp"
#include "comm/helpers.hpp"
#include "shm/doorbell.hpp"
#include "watch/wait.hpp"
#include "watch/watch.hpp"

namespace lockstep::comm {

class Group;

class Job : public std::enable_shared_from_this<Job> {
 public:
  static constexpr size_t kMaxGroups = 1024;

  /// Waits for all ranks. The store is not used afterwards.
  static std::shared_ptr<Job> join(c10d::Store& store, int rank, std::vector<int> global_ranks,
                                   watch::Timeout timeout);
  /// For `join`.
  Job(c10d::Store& store, int rank, std::vector<int> global_ranks, watch::Timeout timeout);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// Equal on all ranks, and unlike any earlier job's.
  const std::string& id() const { return id_; }
  watch::Watch& watch() const { return *watch_; }
  const std::shared_ptr<shm::Arena>& arena() const { return arena_; }
  Helpers& helpers() { return helpers_; }
  shm::Patience patience() const { return patience_; }

  /// Only in a job of several hosts.
  Engine& engine() const { return *engine_; }
  std::unique_ptr<Request> send(int rank, int tag, std::span<const std::byte> data);

  /// A group of these ranks, which include this one. Waits for nobody: members that use the same
  /// name for the same ranks meet in their first call. No ranks means all, as the default group.
  std::shared_ptr<Group> new_group(const std::string& name, std::vector<int> ranks,
                                   watch::Timeout timeout);
  /// The open group of that name, or null.
  std::shared_ptr<Group> find_group(const std::string& name);

  /// Closes all groups, having finished their calls if `drain`, and tells the other ranks.
  void leave(bool drain);
  /// At the end of the process: leaves every job, and gives the helpers a moment to end.
  static void leave_all(bool drain);

 private:
  std::vector<std::shared_ptr<Group>> open_groups();

  unsigned fork_depth_ = shm::fork_depth();
  std::string id_;
  std::shared_ptr<shm::Arena> arena_;
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Gossip> gossip_;
  std::unique_ptr<watch::Watch> watch_;
  Helpers helpers_;
  shm::Patience patience_;
  std::vector<std::atomic<bool>> sent_to_;
  std::atomic<bool> left_{false};

  std::mutex mutex_;
  std::vector<std::weak_ptr<Group>> groups_;
  // How often each name has been given to the same ranks. A node for each would split up the holes
  // that tensors leave in the heap, for good.
  ska::flat_hash_map<uint64_t, uint64_t> uses_;
};

}  // namespace lockstep::comm
