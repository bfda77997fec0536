#include "watch/wait.hpp"

#include <thread>

#include "watch/census.hpp"
#include "watch/language.hpp"
#include "watch/text.hpp"

namespace lockstep::watch {

Pending& Wait::enter() {
  if (!pending_) {
    census::note_call();
    start_ = traced_ ? start_ : Clock::now() - shm::kTick;
    Pending pending;
    pending.id = id_;
    pending.signature = signature();
    pending.in_helper = census::in_helper();
    pending.early = signature_.early;
    pending.joined = signature_.joined;
    pending.ranks = stream_.ranks();
    pending.operation = signature_.operation.text;
    pending.call = signature_.describe();
    pending.group = stream_.group();
    pending.site = site_ != nullptr ? *site_ : language().call_site();
    Watch& watch = stream_.watch();
    const std::scoped_lock lock(watch.mutex_);
    pending.serial = watch.next_serial_++;
    pending_ = watch.waits_.insert(watch.waits_.end(), std::move(pending));
    watch.changed_.notify_all();
  }
  return **pending_;
}

std::chrono::duration<double> Wait::account() {
  Pending& pending = **pending_;
  const std::chrono::duration<double> waited = Clock::now() - start_;
  const double more = waited.count() - std::exchange(pending.seconds, waited.count());
  stream_.watch().progress_.waiting_seconds += pending.in_helper ? 0 : more;
  return waited;
}

void Wait::end() {
  if (traced_) {
    trace::record(signature_.describe(), stream_.group(), start_);
  }
  if (pending_) {
    const std::scoped_lock lock(stream_.watch().mutex_);
    account();
    stream_.watch().waits_.erase(*pending_);
  }
}

// A handler of Ctrl-C runs on top of the wait, which therefore cannot end before it.
void Wait::check_interrupt(bool awaits_own_call) const {
  thread_local const Wait* interrupted = nullptr;
  if (interrupted != nullptr && awaits_own_call && &interrupted->stream_ == &stream_) {
    raise({Fault::deadlock,
           concat("a handler of Ctrl-C has interrupted ", interrupted->signature_.describe(),
                  ", and its own ", signature_.describe(), " at ", language().call_site(),
                  " cannot begin before that has ended.\nOnly set a flag in the handler, and have "
                  "the ranks agree on it between steps.")});
  }
  const Wait* outer = std::exchange(interrupted, holds_a_turn_ ? this : interrupted);
  try {
    language().check_interrupt();
  } catch (...) {
    interrupted = outer;
    throw;
  }
  interrupted = outer;
}

void Wait::waiting_for(std::span<const int> ranks) {
  check_interrupt(ranks.empty());
  stream_.check();
  Pending& pending = enter();
  const std::scoped_lock lock(stream_.watch().mutex_);
  pending.missing.assign(ranks.begin(), ranks.end());
  pending.overdue = account() >= timeout_;
  ++pending.ticks;
}

template <typename Mark>
void Wait::await_verdict(std::span<const int> ranks, Mark mark) {
  waiting_for(ranks);
  Pending& pending = enter();
  {
    const std::scoped_lock lock(stream_.watch().mutex_);
    mark(pending);
  }
  for (;;) {
    std::this_thread::sleep_for(shm::kTick);
    waiting_for(ranks);
  }
}

void Wait::mismatched(const std::string& note, std::span<const int> ranks) {
  await_verdict(ranks, [&](Pending& pending) {
    pending.mismatched = true;
    pending.note = note;
  });
}

void Wait::disconnected(std::span<const int> ranks) {
  await_verdict(ranks, [](Pending& pending) { pending.broken = true; });
}

}  // namespace lockstep::watch
