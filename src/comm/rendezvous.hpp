// How the ranks of a job find each other through a store, and learn who shares their host.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "shm/arena.hpp"
#include "watch/status.hpp"

namespace c10d {
class Store;
}

namespace lockstep::comm {

inline constexpr int kMaxRanksPerHost = 256;

/// Trusts nothing that it finds in the store: an earlier job may have used the same keys.
class Rendezvous {
 public:
  /// Returns when all ranks have come. `global_ranks` has the number that users know each one by.
  Rendezvous(c10d::Store& store, int rank, std::vector<int> global_ranks,
             std::chrono::milliseconds timeout);

  const std::vector<watch::Member>& members() const { return members_; }
  const std::shared_ptr<shm::Arena>& arena() const { return arena_; }
  /// A prefix for keys that no earlier job has used.
  const std::string& prefix() const { return prefix_; }

  /// A barrier after which rank 0, whose process often holds the store, is free to exit.
  void finish();

 private:
  std::vector<std::string> gather(const std::string& stage, const std::string& own);
  std::vector<std::string> collect(const std::string& stage, const std::string& own);
  std::string key(const std::string& stage, int rank) const;
  std::string absentees(const std::string& stage) const;
  void mention_delay(const std::string& stage);
  std::string report_absence(const std::string& stage) const;
  /// Polls, so that Ctrl-C and the timeout are noticed. Returns false at the timeout.
  template <typename Ready>
  bool until(Ready ready) const;

  c10d::Store& store_;
  int rank_;
  std::vector<int> global_ranks_;
  std::chrono::milliseconds timeout_;
  std::chrono::duration<double> slow_limit_;
  bool mentioned_ = false;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::string nonce_;
  std::string prefix_;
  std::vector<watch::Member> members_;
  std::shared_ptr<shm::Arena> arena_;
};

}  // namespace lockstep::comm
