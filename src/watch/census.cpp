#include "watch/census.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "watch/threads.hpp"

namespace lockstep::watch::census {
namespace {

struct Range {
  uintptr_t begin;
  uintptr_t end;
};

struct Roll {
  std::atomic<size_t> others{0};  // counted, besides the main thread
  std::mutex mutex;
  std::map<pid_t, bool> threads;  // helpers and callers, and whether each is counted now
  std::list<Range> futures;
};

/// Never destroyed, since threads outlive `main`.
Roll* roll = new Roll;

struct Thread {
  Thread() = default;
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread() {
    if (id != 0) {
      const std::scoped_lock lock(roll->mutex);
      roll->threads.erase(id);
      roll->others -= helper ? 0 : 1;
    }
  }

  void enrol(bool counted) {
    id = id != 0 ? id : gettid();
    const std::scoped_lock lock(roll->mutex);
    roll->threads[id] = counted;
  }

  pid_t id = 0;  // unless it is not on the roll
  bool seen = false;
  bool helper = false;
};

thread_local Thread this_thread;

// The thread that forks is the child's main thread, and its only one.
[[maybe_unused]] const int on_fork = pthread_atfork(nullptr, nullptr, [] {
  roll = new Roll;
  this_thread.id = 0;
});

std::map<pid_t, bool> known_threads() {
  const std::scoped_lock lock(roll->mutex);
  std::map<pid_t, bool> known = roll->threads;
  known[getpid()] = true;
  return known;
}

/// What those that are counted sleep on.
std::vector<uintptr_t> parked_among(const std::map<pid_t, bool>& known) {
  std::vector<uintptr_t> addresses;
  for (const auto& [thread, is_counted] : known) {
    if (const auto address = is_counted ? threads::parked_on(thread) : std::nullopt) {
      addresses.push_back(*address);
    }
  }
  return addresses;
}

/// Stores and Gloo have threads that only move bytes. Whoever waits for those sets a timeout.
bool serves_sockets(pid_t thread) {
  const std::string name = threads::name(thread);
  return name.starts_with("pt_tcpstore") || name == kGlooThread;
}

/// A handler of one of these may wake a thread. Those of other signals end the job.
bool awaits_signals() {
  return std::ranges::any_of(std::array{SIGALRM, SIGUSR1, SIGUSR2, SIGIO}, [](int signal) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
  });
}

}  // namespace

void note_call() {
  Thread& thread = this_thread;
  if (!thread.seen) [[unlikely]] {
    thread.seen = true;
    if (!thread.helper && gettid() != getpid()) {
      ++roll->others;
      thread.enrol(true);
    }
  }
}

void become_helper() {
  this_thread.helper = true;
  this_thread.enrol(false);
}

bool in_helper() { return this_thread.helper; }

std::function<void()> counted(std::function<void()> task) {
  return [task = std::move(task), busy = keep_busy()] {
    this_thread.enrol(true);
    task();
    this_thread.enrol(false);
  };
}

std::shared_ptr<void> keep_busy() {
  ++roll->others;
  return {roll, [](Roll* own) { --own->others; }};
}

std::shared_ptr<void> note_future(const void* memory, size_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(memory);
  const std::scoped_lock lock(roll->mutex);
  const auto entry = roll->futures.insert(roll->futures.end(), {begin, begin + bytes});
  return {roll, [entry](Roll* own) {
            if (own == roll) {  // a forked child may have inherited its lock locked
              const std::scoped_lock lock(own->mutex);
              own->futures.erase(entry);
            }
          }};
}

size_t count() { return 1 + roll->others; }

bool the_rest_await_futures(size_t waiting) {
  const std::vector<uintptr_t> addresses = parked_among(known_threads());
  const std::scoped_lock lock(roll->mutex);
  for (const Range& future : roll->futures) {
    waiting += std::ranges::count_if(addresses, [&](uintptr_t address) {
      return future.begin <= address && address < future.end;
    });
  }
  return waiting >= count();
}

bool the_rest_sleep(size_t waiting) {
  const std::map<pid_t, bool> known = known_threads();
  if (waiting + parked_among(known).size() < count() || awaits_signals()) {
    return false;
  }
  const std::vector<pid_t> all = threads::all();
  return !all.empty() && std::ranges::all_of(all, [&](pid_t thread) {
    return known.contains(thread) || threads::parked_on(thread) || serves_sockets(thread);
  });
}

}  // namespace lockstep::watch::census
