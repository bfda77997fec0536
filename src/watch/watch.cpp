#include "watch/watch.hpp"

#include <pthread.h>

#include <csignal>
#include <iostream>
#include <utility>

#include "watch/census.hpp"
#include "watch/language.hpp"
#include "watch/launcher.hpp"
#include "watch/report.hpp"
#include "watch/stream.hpp"
#include "watch/text.hpp"
#include "watch/trace.hpp"

namespace lockstep::watch {
namespace {

using namespace std::chrono_literals;

constexpr auto kIdleBeat = 50ms;
/// Between looks at all threads, of which there may be hundreds.
constexpr auto kRollCall = 100ms;

int seat_of(const std::vector<Member>& members, int rank) {
  return static_cast<int>(std::ranges::count(members.begin(), members.begin() + rank,
                                             members[rank].host, &Member::host));
}

}  // namespace

Watch::Watch(std::vector<Member> members, int rank, std::shared_ptr<shm::Arena> arena,
             Courier* courier)
    : members_(std::move(members)),
      rank_(rank),
      seat_(seat_of(members_, rank)),
      fork_depth_(shm::fork_depth()),
      board_(std::move(arena)),
      courier_(courier),
      inspector_(members_, rank, board_, courier) {
  launcher::forget_error();
  trace::begin(members_[rank].global_rank);
  std::unique_lock lock(mutex_);
  thread_ = std::thread([this] { run(); });
  changed_.wait(lock, [this] { return seated_; });
}

void Watch::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) {
    thread_.join();
  }
  trace::flush();
}

Status Watch::status() {
  Status status;
  const std::scoped_lock lock(mutex_);
  status.presence = leaving_ ? Presence::left : Presence::running;
  status.progress = progress_;
  status.streams.assign(closed_.begin(), closed_.end());
  for (const Stream* stream : streams_) {
    stream->describe(status);
  }
  for (const auto& [peer, tally] : tallies_) {
    status.tallies.push_back(tally);
  }
  if (!leaving_) {
    status.waits.assign(waits_.begin(), waits_.end());
    status.blocked = waits_.size() >= census::count();
  }
  return status;
}

void Watch::look_at_threads(Status& status) {
  const Clock::time_point now = Clock::now();
  const std::chrono::duration<double> beat = now - std::exchange(last_look_, now);
  if (status.waits.empty()) {
    still_ = false;
    last_roll_call_ = now;
    return;
  }
  if (now - last_roll_call_ >= kRollCall) {
    still_ = census::the_rest_sleep(status.waits.size());
    last_roll_call_ = now;
  }
  status.still = still_;
  status.blocked = status.blocked || census::the_rest_await_futures(status.waits.size());
  if (const Pending& wait = status.foremost(); wait.in_helper && (status.blocked || still_)) {
    const std::scoped_lock lock(mutex_);
    progress_.waiting_seconds += std::min(beat.count(), wait.seconds);
  }
}

void Watch::run() {
  census::become_helper();
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  board_.occupy(seat_);
  std::unique_lock lock(mutex_);
  seated_ = true;
  changed_.notify_all();
  for (bool vacated = false; !vacated || !stopping_;) {
    const bool ending = stopping_ || leaving_;
    const bool waiting = !waits_.empty();
    lock.unlock();
    if (!vacated) {
      Status current = status();
      look_at_threads(current);
      board_.publish(seat_, std::move(current));
    }
    if (ending && !std::exchange(vacated, true)) {
      board_.vacate(seat_);
    }
    if (!waiting || !healthy()) {
      board_.release(seat_);
    } else if (board_.lease(seat_)) {
      if (const std::optional<Failure> failure = inspector_.inspect()) {
        fail(*failure);
      }
    }
    if (courier_ != nullptr) {
      courier_->tick();
    }
    trace::flush();
    lock.lock();
    changed_.notify_all();
    seated_ = !vacated;
    changed_.wait_for(lock, waiting || ending ? shm::kTick : kIdleBeat, [&] {
      return stopping_ || (leaving_ && !vacated) || (!waiting && !waits_.empty());
    });
  }
}

void Watch::check_process() const {
  if (fork_depth_ != shm::fork_depth()) [[unlikely]] {
    raise({Fault::closed,
           "this process is a forked child of the one that created the process group, and cannot "
           "use it. Make the call in the parent."});
  }
}

void Watch::refuse() const {
  check_process();
  if (!census::in_helper()) {
    note_heard();
  }
  raise(board_.failed() ? board_.failure()
                        : Failure{Fault::closed, "the process group has been destroyed"});
}

void Watch::tell_unheard() const {
  if (board_.failed()) {
    note_heard();
    std::cerr << concat(
        "lockstep: a call that was never waited for has failed: ", board_.failure().report, '\n');
  }
}

void Watch::fail(const Failure& failure) {
  if (board_.fail(failure) && courier_ != nullptr) {
    courier_->announce({.kind = Message::Kind::failure, .failure = failure});
  }
}

void Watch::abandon(const std::string& call, const std::string& reason) {
  if (healthy()) {
    fail({Fault::peer_lost, concat(introduce(members_[rank_]), " gave up in the middle of ", call,
                                   ": ", reason.substr(0, reason.find('\n')))});
  }
}

void Watch::leave() {
  std::unique_lock lock(mutex_);
  leaving_ = true;
  changed_.notify_all();
  changed_.wait(lock, [this] { return !seated_; });
  lock.unlock();
  if (courier_ != nullptr) {
    courier_->announce({.kind = Message::Kind::goodbye, .statuses = {status()}});
  }
}

void Watch::deliver(int from, Message message) {
  if (message.kind == Message::Kind::question) {
    courier_->send(from, {.kind = Message::Kind::answer, .statuses = inspector_.local_statuses()});
  } else if (message.kind == Message::Kind::failure) {
    board_.fail(message.failure);
  } else {
    inspector_.hear(from, std::move(message));
  }
}

void Watch::count_message(int peer, bool sent) {
  const std::scoped_lock lock(mutex_);
  Tally& tally = tallies_.try_emplace(peer, Tally{peer}).first->second;
  ++(sent ? tally.sent : tally.received);
}

void Watch::count_round(double waiting_seconds) {
  std::unique_lock lock(mutex_);
  ++progress_.rounds;
  if (std::chrono::duration<double>(waiting_seconds) < shm::kTick) {  // or its Wait has counted it
    progress_.waiting_seconds += waiting_seconds;
  }
  if (const Clock::time_point now = Clock::now(); now - site_taken_ > 250ms) {
    site_taken_ = now;
    lock.unlock();
    std::string site = language().call_site();
    lock.lock();
    progress_.site = std::move(site);
  }
}

}  // namespace lockstep::watch
