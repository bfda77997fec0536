#include "watch/stream.hpp"

#include "watch/language.hpp"

namespace lockstep::watch {
namespace {

/// Only this many closed streams are remembered. A wait on an older one is found as a deadlock.
constexpr size_t kRemembered = 512;

}  // namespace

Stream::Stream(Watch& watch, uint64_t id, std::string group, std::vector<int> ranks)
    : watch_(watch), id_(id), group_(std::move(group)), ranks_(std::move(ranks)) {
  const std::scoped_lock lock(watch_.mutex_);
  watch_.streams_.push_back(this);
}

Stream::Posting Stream::post(const CallId& call) {
  const std::scoped_lock lock(mutex_);
  return posted_.insert(posted_.end(), call);
}

void Stream::withdraw(Posting posting) {
  const std::scoped_lock lock(mutex_);
  posted_.erase(posting);
}

void Stream::close() {
  const std::scoped_lock lock(watch_.mutex_);
  if (closed_.exchange(true)) {
    return;
  }
  watch_.streams_.remove(this);
  watch_.closed_.push_back(state());
  if (watch_.closed_.size() > kRemembered) {
    watch_.closed_.pop_front();
  }
}

void Stream::refuse() const { raise({Fault::closed, group_ + " has been destroyed"}); }

void Stream::describe(Status& status) const {
  status.streams.push_back(state());
  const std::scoped_lock lock(mutex_);
  status.posted.insert(status.posted.end(), posted_.begin(), posted_.end());
}

}  // namespace lockstep::watch
