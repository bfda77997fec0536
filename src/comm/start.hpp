// From a place in a job to the store through which its ranks meet.
#pragma once

#include <chrono>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "comm/place.hpp"

namespace lockstep::comm {

/// Serves the store or connects to it, and gives this rank its share of the host's cores.
/// The keys lie where init_process_group() would put them.
c10::intrusive_ptr<c10d::Store> start(const Place& place, std::chrono::milliseconds timeout);

/// The part of such a store that PyTorch hands to the default group's backend.
c10::intrusive_ptr<c10d::Store> default_groups_store(c10::intrusive_ptr<c10d::Store> store);

[[noreturn]] void raise_rank_0_absent(const std::string& address, int port,
                                      std::chrono::milliseconds timeout);

}  // namespace lockstep::comm
