// Threads for whatever must go on while the user's threads do something else.
#pragma once

#include <chrono>
#include <functional>
#include <memory>

namespace lockstep::comm {

/// A task never queues behind another, because it may wait for one that comes later. Threads start
/// on demand and end when idle. Tasks must not throw, and must own what they use.
class Helpers {
 public:
  Helpers();

  /// For a task that makes no call that another rank could be waiting for.
  void run_quietly(std::function<void()> task);
  /// Until the task ends or waits, the watch does not take this rank for blocked.
  void run(std::function<void()> task);

  /// Waits until all tasks have ended. Returns false if that takes longer than `limit`.
  bool drain(std::chrono::milliseconds limit);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace lockstep::comm
