// The text of each finding: what happened, what each rank was doing and where, and what to change.
#pragma once

#include <string>
#include <vector>

#include "watch/snapshot.hpp"

namespace lockstep::watch {

std::string report_mismatch(const Snapshot& snapshot, const std::vector<Witness>& callers,
                            const std::vector<int>& ranks);
std::string report_loss(const Snapshot& snapshot, const Witness& witness,
                        const std::vector<int>& lost);
std::string report_deadlock(const Snapshot& snapshot, const std::vector<Witness>& stuck);
std::string report_timeout(const Snapshot& snapshot, const Witness& witness);

/// One line about a long wait that is not an error.
std::string report_slow(const Snapshot& snapshot, const Witness& witness);

/// "rank 1 (process 4242 on node7)".
std::string introduce(const Member& member);

/// What a rank is doing, in a few words, and where.
std::pair<std::string, std::string> describe(const Status& status);

}  // namespace lockstep::watch
