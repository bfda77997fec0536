#include "watch/census.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>

namespace lockstep::watch::census {
namespace {

std::atomic<int> others{0};  // besides the main thread

struct Thread {
  Thread() = default;
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread() { others -= counted ? 1 : 0; }

  bool seen = false;
  bool counted = false;
  bool helper = false;
};

thread_local Thread this_thread;

// The thread that forks is the child's main thread, and its only one.
[[maybe_unused]] const int on_fork = pthread_atfork(nullptr, nullptr, [] {
  others = 0;
  this_thread.counted = false;
});

}  // namespace

void note_call() {
  Thread& thread = this_thread;
  if (!thread.seen) [[unlikely]] {
    thread.seen = true;
    thread.counted = !thread.helper && gettid() != getpid();
    others += thread.counted ? 1 : 0;
  }
}

void become_helper() { this_thread.helper = true; }

bool in_helper() { return this_thread.helper; }

std::shared_ptr<void> busy_helper() {
  ++others;
  return {&others, [](void*) { --others; }};
}

int count() { return 1 + others; }

}  // namespace lockstep::watch::census
