// A timeline of this process's calls, kept only when someone has asked for it.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "shm/time.hpp"

namespace lockstep::watch::trace {

struct Event {
  std::string name;
  std::string group;
  int thread;
  double start;  // seconds on the host's monotonic clock
  double seconds;
};

/// Events beyond this many are dropped.
inline constexpr size_t kMaxEvents = 1'000'000;

extern std::atomic<bool> enabled;

/// Notes an event that began at `start` and ends now.
void record(std::string name, std::string group, shm::Clock::time_point start);
std::vector<Event> take();

}  // namespace lockstep::watch::trace
