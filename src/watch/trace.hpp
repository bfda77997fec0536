// A timeline of this process's calls, kept only under `lockstep run --trace`. It goes to the
// launcher bit by bit, so that little is lost when the process is killed.
#pragma once

#include <atomic>
#include <string_view>

#include "shm/time.hpp"

namespace lockstep::watch::trace {

/// Events beyond this many are dropped.
inline constexpr size_t kMaxEvents = 1'000'000;

extern std::atomic<bool> enabled;

/// Call when this process joins a job.
void begin(int global_rank);
/// Notes an event that began at `start` and ends now.
void record(std::string_view name, std::string_view group, shm::Clock::time_point start);
void flush();

}  // namespace lockstep::watch::trace
