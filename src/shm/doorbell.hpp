// Waiting for a condition in shared memory: spin briefly, then yield, then sleep on a futex.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#include "shm/time.hpp"

namespace lockstep::shm {

/// How long to stay awake before sleeping.
struct Patience {
  /// The first spins do not pause, which would add a fifth to the time that a flag takes to arrive.
  static constexpr unsigned kEagerSpins = 512;

  unsigned spins = 0;
  std::chrono::microseconds yielding{0};

  /// Every rank has a core: the answer is usually microseconds away, and a futex costs fifty.
  static constexpr Patience roomy() { return {kEagerSpins + 256, std::chrono::microseconds(3000)}; }
  /// The thread that we wait for may need this very core.
  static constexpr Patience crowded() { return {0, std::chrono::microseconds(200)}; }
};

/// Zero bytes are a valid doorbell, so it can live in fresh shared memory.
class Doorbell {
 public:
  /// Call after making some waiter's condition true. No system call unless someone sleeps.
  void ring() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    ring_in_order();
  }
  /// The same without the fence, if a sequentially consistent write has made the condition true.
  void ring_in_order() {
    if (sleepers_ != 0) {
      wake();
    }
  }

  /// Returns once `ready()` is true, and calls `tick()`, which may throw, every kTick until then.
  template <typename Ready, typename Tick>
  void wait(Patience patience, Ready&& ready, Tick&& tick) {
    for (unsigned spin = 0; spin <= patience.spins; ++spin) {
      if (ready()) {
        return;
      }
      if (spin >= Patience::kEagerSpins) {
        relax();
      }
    }
    const Clock::time_point start = Clock::now();
    while (Clock::now() - start < patience.yielding) {
      std::this_thread::yield();
      if (ready()) {
        return;
      }
    }
    const Sleeper sleeper(*this);
    for (Clock::time_point next = start + kTick;;) {
      const uint32_t rings = rings_.load(std::memory_order_acquire);
      if (ready()) {
        return;
      }
      if (const Clock::time_point now = Clock::now(); now < next) {
        sleep(rings, next - now);
      } else {
        tick();
        next = Clock::now() + kTick;
      }
    }
  }

 private:
  struct Sleeper {
    explicit Sleeper(Doorbell& doorbell) : count(doorbell.sleepers_) {
      count.fetch_add(1);
      std::atomic_thread_fence(std::memory_order_seq_cst);  // pairs with the one in ring()
    }
    Sleeper(const Sleeper&) = delete;
    Sleeper& operator=(const Sleeper&) = delete;
    ~Sleeper() { count.fetch_sub(1); }

    std::atomic<uint32_t>& count;
  };

  static void relax() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("isb" ::: "memory");
#endif
  }

  void wake();
  void sleep(uint32_t rings, std::chrono::nanoseconds limit);

  std::atomic<uint32_t> rings_{0};
  std::atomic<uint32_t> sleepers_{0};
};

}  // namespace lockstep::shm
