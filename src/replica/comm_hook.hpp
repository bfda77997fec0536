// A user's communication hook, in place of the averaging.
#pragma once

#include <vector>

#include "replica/gradients.hpp"

namespace c10d {
class CommHookInterface;
}

namespace lockstep::replica {

/// Runs whole buckets through the hook, each to its end before the next, so that the collectives
/// that a hook's callbacks start are in the same order on all ranks. Buckets hold every trainable
/// parameter, used or not, because hooks keep state by a bucket's index.
void run_comm_hook(c10d::CommHookInterface& hook, Meeting& meeting, const Parameters& parameters,
                   const std::vector<Claim>& claims, const std::vector<size_t>& caps);

}  // namespace lockstep::replica
