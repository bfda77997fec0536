// From what every rank is doing to what is wrong. Pure functions of a snapshot.
#pragma once

#include <chrono>
#include <optional>
#include <string>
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

/// A suspicion. It is true once it has lasted for `patience` with the same witnesses, each of
/// which has meanwhile looked again and found that it must still wait.
struct Finding {
  Failure failure;
  std::vector<Witness> witnesses;
  std::chrono::milliseconds patience;
};

std::optional<Finding> diagnose(const Snapshot& snapshot);

/// The ranks that a wait needs a call from, and that have not made it.
std::vector<int> awaited(const Snapshot& snapshot, const Witness& witness);

}  // namespace lockstep::watch
