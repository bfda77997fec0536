// A channel: an ordered stream of checked collectives among some ranks.
#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "comm/circle.hpp"
#include "shm/collectives.hpp"
#include "watch/census.hpp"
#include "watch/wait.hpp"

namespace lockstep::comm {

using watch::Signature;
using watch::Timeout;
using watch::Wait;

/// The work of one call: any number of primitives, the same ones on every rank.
using Body = std::function<void(shm::Collectives&, Wait&)>;
/// Gets the error, or null.
using OnDone = std::function<void(const std::exception_ptr&)>;

/// Grows whenever this process makes a call with more than a few numbers in it.
inline std::atomic<uint64_t> bulk_calls{0};

inline void count_bulk(const Signature& signature) {
  constexpr int64_t kFew = 16;
  if (signature.count > kFew || !signature.sizes.empty()) {  // a lost update does no harm
    bulk_calls.store(bulk_calls.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
}

/// A call that runs in the background.
struct Ticket {
  Signature signature;
  Timeout timeout;
  Body body;
  OnDone on_done{};
  std::string site{};

  uint64_t number = 0;
  std::exception_ptr error{};
  std::atomic<bool> done{false};
};

/// Calls run in the order in which they were made, from whichever threads. If one fails after it
/// has begun, the ranks are out of step, and so the whole job fails.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  Channel(Circle circle, watch::Role role);

  const Circle& circle() const { return circle_; }
  int rank() const { return circle_.me; }
  int size() const { return circle_.size(); }
  /// How many calls this rank has made.
  uint64_t calls() const { return stream_.issued(); }

  bool idle() const { return finished_ == calls(); }

  /// Makes a call on this thread.
  template <typename Function>
  void run(const Signature& signature, Timeout timeout, Function&& body) {
    const uint64_t number = issue(signature);
    Wait wait(stream_, id(number), signature, timeout);
    wait.hold_a_turn();
    try {
      if (finished_.load(std::memory_order_acquire) != number - 1) [[unlikely]] {
        await_turn(number, wait);
      }
      body(*transport_, wait);
    } catch (...) {
      abandon(signature);
      throw;
    }
    finish(number);
  }

  /// Makes a call on a helper thread, or on the first thread that waits for it.
  void submit(const std::shared_ptr<Ticket>& ticket);
  /// Throws the call's error. Returns false if `limit` passes first, which does the call no harm.
  bool wait(Ticket& ticket, Timeout limit = watch::kForever);
  /// Waits, in the watch's sight, for something that this rank's helpers will bring about.
  void await_helpers(const Signature& signature, shm::Doorbell& doorbell,
                     const std::function<bool()>& done);

  /// Waits for the calls that were submitted.
  void drain();
  /// Refuses further calls, and frees the shared memory.
  void close();

 private:
  watch::CallId id(uint64_t number) const {
    return {.role = role_, .stream = stream_.id(), .number = number};
  }
  watch::CallId id(const Ticket& ticket, bool in_background) const;
  uint64_t issue(const Signature& signature) {
    stream_.watch().check();
    watch::census::note_call();
    count_bulk(signature);
    const uint64_t number = stream_.issue();
    stream_.check();  // after the number, which keeps `close` from freeing the transport
    return number;
  }
  void await_turn(uint64_t number, Wait& wait);
  void finish(uint64_t number) {
    stream_.finish(number);
    finished_ = number;
    if (queued_ != 0) [[unlikely]] {  // or else whoever queues the next ticket sees `finished_`
      const std::scoped_lock lock(mutex_);
      schedule();
    }
    doorbell_.ring_in_order();
  }
  /// Call while handling the exception.
  void abandon(const Signature& signature);

  // These three need the lock.
  bool has_due_ticket() const;
  std::shared_ptr<Ticket> take_ticket(uint64_t up_to);
  void schedule();

  /// Runs due tickets on this thread.
  void help(uint64_t up_to);
  void execute(Ticket& ticket, bool in_background);

  Circle circle_;
  watch::Role role_;
  watch::Stream stream_;
  std::unique_ptr<shm::Collectives> transport_;

  std::mutex mutex_;
  std::deque<std::shared_ptr<Ticket>> queue_;
  std::weak_ptr<Ticket> last_ticket_;
  bool scheduled_ = false;
  std::atomic<size_t> queued_{0};
  std::atomic<uint64_t> finished_{0};
  shm::Doorbell doorbell_;
};

/// Thrown from a tick to end a wait whose own limit has passed.
struct LimitPassed : std::exception {};

/// Has `await(tick)` call `tick` until `limit` has passed. Returns whether it returned by then.
template <typename Await, typename Tick>
bool within(Timeout limit, Await await, Tick tick) {
  const shm::Clock::time_point start =
      limit == watch::kForever ? shm::Clock::time_point() : shm::Clock::now();
  // A wait that will soon end by itself is no part of a deadlock.
  const auto not_blocked = limit <= std::chrono::minutes(1) ? watch::census::keep_busy() : nullptr;
  try {
    await([&] {
      if (limit != watch::kForever && shm::Clock::now() - start >= limit) {
        throw LimitPassed();
      }
      tick();
    });
  } catch (const LimitPassed&) {
    return false;
  }
  return true;
}

}  // namespace lockstep::comm
