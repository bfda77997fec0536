// One rank's part in watching a job. A thread publishes the rank's status on the board, and has
// long waits inspected. Calls that do not wait long pay for none of it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "watch/board.hpp"
#include "watch/courier.hpp"
#include "watch/inspector.hpp"

namespace lockstep::watch {

class Stream;

class Watch {
 public:
  /// `courier` is null if the job has one host, and otherwise has to outlive the watch.
  Watch(std::vector<Member> members, int rank, std::shared_ptr<shm::Arena> arena, Courier* courier);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { stop(); }

  const std::vector<Member>& members() const { return members_; }
  int rank() const { return rank_; }
  bool crowded() const { return board_.crowded(); }

  bool healthy() const { return !board_.failed() && !leaving_.load(std::memory_order_relaxed); }
  /// Throws if the job has failed, or if this process is not, or no longer, part of it.
  void check() const {
    if (fork_depth_ != shm::fork_depth() || !healthy()) [[unlikely]] {
      refuse();
    }
  }
  /// Throws in a forked child, which has none of the shared memory.
  void check_process() const;
  /// Fails the whole job: every call of every rank raises this, now and from now on.
  void fail(const Failure& failure);
  /// Whether the program has got an error of the job's, from a call or from its Work.
  bool heard() const { return heard_; }
  void note_heard() const { heard_ = true; }
  /// Prints the job's failure, if it has one, for a program that will not get it any more.
  void tell_unheard() const;
  /// Fails the job because this rank has given up half-way through a call.
  void abandon(const std::string& call, const std::string& reason);

  /// Ends this rank's waits and tells the others that it has gone.
  void leave();
  /// Ends the thread, after which the courier gets no more ticks.
  void stop();

  void deliver(int from, Message message);

  /// Notes a finished send or receive on the engine.
  void count_message(int peer, bool sent);
  /// Notes a finished round, and now and then where in the user's code it was.
  void count_round(double waiting_seconds);

 private:
  friend class Stream;
  friend class Wait;

  [[noreturn]] void refuse() const;
  void run();
  Status status();
  /// Adds what it takes the kernel to see. For the watch's thread.
  void look_at_threads(Status& status);

  std::vector<Member> members_;
  int rank_;
  int seat_;
  unsigned fork_depth_;
  Board board_;
  Courier* courier_;
  Inspector inspector_;
  std::atomic<bool> leaving_{false};
  mutable std::atomic<bool> heard_{false};

  Clock::time_point last_look_;
  Clock::time_point last_roll_call_;
  bool still_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool seated_ = false;
  bool stopping_ = false;
  std::list<const Stream*> streams_;
  std::deque<StreamState> closed_;
  std::list<Pending> waits_;
  uint64_t next_serial_ = 1;
  std::map<int, Tally> tallies_;
  Progress progress_;
  Clock::time_point site_taken_;
  std::thread thread_;
};

}  // namespace lockstep::watch
