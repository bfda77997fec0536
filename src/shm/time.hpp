// The clock of all waits.
#pragma once

#include <chrono>

namespace lockstep::shm {

using Clock = std::chrono::steady_clock;

/// A long wait comes up for air this often.
inline constexpr std::chrono::milliseconds kTick{10};

}  // namespace lockstep::shm
