#include "shm/doorbell.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace lockstep::shm {

void Doorbell::wake() {
  rings_.fetch_add(1, std::memory_order_release);
  syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Doorbell::sleep(uint32_t rings, std::chrono::nanoseconds limit) {
  const timespec timeout{.tv_sec = 0, .tv_nsec = limit.count()};
  syscall(SYS_futex, &rings_, FUTEX_WAIT, rings, &timeout, nullptr, 0);
}

}  // namespace lockstep::shm
