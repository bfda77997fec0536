#include "watch/trace.hpp"

#include <pthread.h>
#include <unistd.h>

#include <fstream>
#include <mutex>
#include <utility>

#include "watch/launcher.hpp"
#include "watch/text.hpp"

namespace lockstep::watch::trace {
namespace {

struct Log {
  std::mutex mutex;
  std::string file;
  int rank = 0;
  size_t count = 0;
  std::string lines;
};

/// Never destroyed: helpers may outlive statics.
Log* log = new Log;

[[maybe_unused]] const int on_fork = pthread_atfork(nullptr, nullptr, [] { log = new Log; });

}  // namespace

std::atomic<bool> enabled{false};

void begin(int global_rank) {
  const std::scoped_lock lock(log->mutex);
  log->file = launcher::trace_file();
  enabled = !log->file.empty();
  log->rank = global_rank;
}

// Tabs part the fields, and times are nanoseconds of the host's monotonic clock.
void record(std::string_view name, std::string_view group, shm::Clock::time_point start) {
  const std::chrono::nanoseconds since = start.time_since_epoch();
  const std::chrono::nanoseconds length = shm::Clock::now() - start;
  const std::scoped_lock lock(log->mutex);
  if (++log->count <= kMaxEvents) {
    log->lines += concat('\n', log->rank, '\t', gettid(), '\t', since.count(), '\t', length.count(),
                         '\t', printable(name), '\t', printable(group));
  }
}

void flush() {
  std::unique_lock lock(log->mutex);
  const std::string lines = std::exchange(log->lines, {});
  if (!lines.empty()) {
    std::ofstream file(log->file, std::ios::app);
    lock.unlock();
    file << lines;  // in one write
  }
}

}  // namespace lockstep::watch::trace
