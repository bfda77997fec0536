#include "shm/system.hpp"

#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <random>
#include <set>
#include <system_error>

namespace lockstep::shm {
namespace {

struct ForkState {
  std::mutex mutex;
  std::set<int> descriptors;
};

ForkState& fork_state() {
  static ForkState* const state = [] {
    pthread_atfork([] { fork_state().mutex.lock(); }, [] { fork_state().mutex.unlock(); },
                   [] {
                     ForkState& child = fork_state();
                     for (const int fd : std::exchange(child.descriptors, {})) {
                       close(fd);
                     }
                     ++forks_above;
                     child.mutex.unlock();
                   });
    return new ForkState;  // never destroyed: threads may outlive static destructors
  }();
  return *state;
}

[[maybe_unused]] const ForkState& counting_from_the_start = fork_state();

}  // namespace

unsigned forks_above = 0;

void throw_errno(const std::string& action) {
  const int code = errno;
  throw std::system_error(code, std::generic_category(), "lockstep could not " + action);
}

uint64_t random_id() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

Descriptor::Descriptor(int fd, const std::string& action) : fd_(fd) {
  if (fd < 0) {
    throw_errno(action);
  }
  const std::scoped_lock lock(fork_state().mutex);
  fork_state().descriptors.insert(fd);
}

Descriptor::~Descriptor() {
  const std::scoped_lock lock(fork_state().mutex);
  if (fork_state().descriptors.erase(fd_) != 0) {
    close(fd_);
  }
}

}  // namespace lockstep::shm
