#include "watch/trace.hpp"

#include <unistd.h>

#include <mutex>
#include <utility>

namespace lockstep::watch::trace {
namespace {

struct Log {
  std::mutex mutex;
  std::vector<Event> events;
};

Log& log() {
  static Log* const instance = new Log;  // never destroyed: helpers may outlive statics
  return *instance;
}

}  // namespace

std::atomic<bool> enabled{false};

void record(std::string name, std::string group, shm::Clock::time_point start) {
  using Seconds = std::chrono::duration<double>;
  const Seconds length = shm::Clock::now() - start;
  const std::scoped_lock lock(log().mutex);
  if (log().events.size() < kMaxEvents) {
    log().events.push_back({std::move(name), std::move(group), gettid(),
                            Seconds(start.time_since_epoch()).count(), length.count()});
  }
}

std::vector<Event> take() {
  const std::scoped_lock lock(log().mutex);
  return std::exchange(log().events, {});
}

}  // namespace lockstep::watch::trace
