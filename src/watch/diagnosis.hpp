// From what every rank is doing to what is wrong. Pure functions of a snapshot.
#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "watch/snapshot.hpp"

namespace lockstep::watch {

/// A suspicion. It is true once it has lasted for `patience` with the same witnesses, each of
/// which has meanwhile looked again and found that it must still wait.
struct Finding {
  Failure failure;
  std::vector<Witness> witnesses;
  std::chrono::milliseconds patience;
};

std::optional<Finding> diagnose(const Snapshot& snapshot);

}  // namespace lockstep::watch
