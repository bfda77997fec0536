// The notice board that the ranks of one host share: who is alive, what each is doing, and the
// job's failure if there is one.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "shm/arena.hpp"
#include "watch/status.hpp"

namespace lockstep::watch {

/// Ranks have seats, numbered from 0 within the host.
class Board {
 public:
  /// A status that encodes to more than this is cut down, and can then prove no deadlock.
  static constexpr size_t kStatusBytes = size_t{192} << 10;

  /// A new arena with a board for these ranks at its front.
  static std::shared_ptr<shm::Arena> create_arena(const std::vector<Member>& members);
  explicit Board(std::shared_ptr<shm::Arena> arena);

  std::vector<Member> members() const;

  /// The seat's rank counts as alive from now until the calling thread vacates it or dies.
  /// The kernel reports that death at once, and a forked child cannot hide it.
  void occupy(int seat);
  void vacate(int seat);
  /// Whether the host's ranks outnumber the cores that they may run on. Valid once all have seats.
  bool crowded() const;

  /// For the seat's occupant.
  void publish(int seat, Status status);
  Status read(int seat) const;

  /// One rank per host inspects at a time. The lease lapses unless it is renewed.
  bool lease(int seat);
  void release(int seat);

  /// Only the first failure is kept. Returns whether this was it.
  bool fail(const Failure& failure);
  bool failed() const { return failed_->load(std::memory_order_acquire); }
  Failure failure() const;

 private:
  struct Head;
  struct Seat;

  Seat& at(int seat) const;

  std::shared_ptr<shm::Arena> arena_;
  Head* head_;
  const std::atomic<bool>* failed_;
};

}  // namespace lockstep::watch
