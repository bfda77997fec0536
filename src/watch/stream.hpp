// A sequence of calls among some ranks, as the watch sees it: how far this rank has come.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <mutex>
#include <string>
#include <vector>

#include "watch/watch.hpp"

namespace lockstep::watch {

class Stream {
 public:
  /// `id` is the same on all ranks. `group` is what reports call them, such as "the default group".
  Stream(Watch& watch, uint64_t id, std::string group, std::vector<int> ranks);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { close(); }

  Watch& watch() const { return watch_; }
  uint64_t id() const { return id_; }
  const std::string& group() const { return group_; }
  const std::vector<int>& ranks() const { return ranks_; }

  /// Numbers the next collective.
  uint64_t issue() { return ++issued_; }
  void finish(uint64_t number) { finished_.store(number, std::memory_order_relaxed); }
  uint64_t issued() const { return issued_; }

  /// Lists a send or receive as unfinished, until it is withdrawn.
  using Posting = std::list<CallId>::iterator;
  Posting post(const CallId& call);
  void withdraw(Posting posting);

  /// Tells the others that this rank will make no more calls.
  void close();
  /// Throws if no call can be made.
  void check() const {
    watch_.check();
    if (closed_) [[unlikely]] {
      refuse();
    }
  }

  void describe(Status& status) const;

 private:
  [[noreturn]] void refuse() const;
  StreamState state() const { return {id_, issued_, finished_, closed_}; }

  Watch& watch_;
  uint64_t id_;
  std::string group_;
  std::vector<int> ranks_;
  std::atomic<uint64_t> issued_{0};
  std::atomic<uint64_t> finished_{0};
  std::atomic<bool> closed_{false};
  mutable std::mutex mutex_;
  std::list<CallId> posted_;
};

}  // namespace lockstep::watch
