// Some ranks of a job, and how they lie on its hosts.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/job.hpp"
#include "shm/team.hpp"

namespace lockstep::comm {

struct Circle {
  Circle(std::shared_ptr<Job> owner, uint64_t key, std::string title, std::vector<int> members);

  /// The same ranks under another key, for traffic that must not pair with this one's.
  Circle derive(uint64_t purpose) const;

  int size() const { return static_cast<int>(ranks.size()); }
  bool spans_hosts() const { return hosts.size() > 1; }
  /// The number that users know a member by.
  int global_rank(int member) const { return job->watch().members()[ranks[member]].global_rank; }
  /// The members on this host.
  shm::Party party() const;

  std::shared_ptr<Job> job;
  uint64_t key;            // the same on all members
  std::string title;       // for reports
  std::vector<int> ranks;  // each member's rank in the job
  int me = 0;
  std::vector<std::vector<int>> hosts;  // the members on each host; the first is its leader
  int host = 0;
};

}  // namespace lockstep::comm
