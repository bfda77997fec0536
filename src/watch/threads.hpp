// What the kernel says of this process's threads. Where it does not say, none counts as parked.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::watch::threads {

/// Empty if they cannot be listed.
std::vector<pid_t> all();

std::string name(pid_t thread);

/// A thread is parked if it sleeps, with no timeout, until another thread of this process wakes it:
/// on a lock, a condition, a queue or a future, or to join that thread. Gives the futex's address.
std::optional<uintptr_t> parked_on(pid_t thread);

}  // namespace lockstep::watch::threads
