// One thread's stay in one call. It costs nothing until the call has waited for a tick; from then
// on the watch knows about it, and the wait ends when the job fails or the user presses Ctrl-C.
#pragma once

#include <chrono>
#include <list>
#include <optional>
#include <string>

#include "shm/collectives.hpp"
#include "watch/signature.hpp"
#include "watch/stream.hpp"
#include "watch/trace.hpp"

namespace lockstep::watch {

using Timeout = std::chrono::milliseconds;
inline constexpr Timeout kForever = Timeout::max();

class Wait final : public shm::Call {
 public:
  /// `site` is for a thread that works on behalf of the user's.
  Wait(const Stream& stream, const CallId& id, const Signature& signature, Timeout timeout,
       const std::string* site = nullptr)
      : Call(signature.hash()),
        stream_(stream),
        id_(id),
        signature_(signature),
        timeout_(timeout),
        site_(site),
        traced_(trace::enabled.load(std::memory_order_relaxed)),
        start_(traced_ ? Clock::now() : Clock::time_point()) {}
  ~Wait() {
    if (pending_ || traced_) [[unlikely]] {
      end();
    }
  }

  /// Later calls of the stream cannot begin until this thread has gone on.
  void hold_a_turn() { holds_a_turn_ = true; }

  void waiting_for(std::span<const int> ranks) override;

  // These report a fault, wait for the watch to hear from the other ranks, and throw its verdict.
  [[noreturn]] void mismatched() override { mismatched({}, {}); }
  /// For a mismatch that signatures do not show. `note` explains it; `ranks` caused it.
  [[noreturn]] void mismatched(const std::string& note, std::span<const int> ranks);
  [[noreturn]] void disconnected(std::span<const int> ranks) override;

 private:
  Pending& enter();
  /// Brings the time waited up to date, and returns it. Needs the watch's lock.
  std::chrono::duration<double> account();
  void end();
  void check_interrupt(bool awaits_own_call) const;
  template <typename Mark>
  [[noreturn]] void await_verdict(std::span<const int> ranks, Mark mark);

  const Stream& stream_;
  CallId id_;
  const Signature& signature_;
  Timeout timeout_;
  const std::string* site_;
  bool traced_;
  bool holds_a_turn_ = false;
  Clock::time_point start_;
  std::optional<std::list<Pending>::iterator> pending_;
};

}  // namespace lockstep::watch
