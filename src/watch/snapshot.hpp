// What every rank is doing, and who therefore waits for whom.
#pragma once

#include <vector>

#include "watch/status.hpp"

namespace lockstep::watch {

struct Snapshot {
  const std::vector<Member>& members;
  std::vector<Status> statuses;  // by rank, and not all taken at the same instant
  int host;                      // the one that is looking
};

/// One rank's wait.
struct Witness {
  int rank;
  const Pending* wait;
};

inline bool is_collective(const Pending& wait) { return wait.id.role <= Role::bucket; }

/// The ranks that could be the other end of a send or receive.
std::vector<int> partners(const Witness& witness);

/// Whether `sender` has sent something that this receive may yet get.
bool is_under_way(const Snapshot& snapshot, int sender, const Witness& witness);

/// The ranks that a wait needs a call from, and that have not made it.
std::vector<int> awaited(const Snapshot& snapshot, const Witness& witness);

}  // namespace lockstep::watch
