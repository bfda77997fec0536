// Looks into long waits: gathers every rank's status, has it diagnosed, and confirms the finding.
// One rank per host does this, and only while some rank of the host is waiting.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "shm/time.hpp"
#include "watch/board.hpp"
#include "watch/courier.hpp"
#include "watch/diagnosis.hpp"

namespace lockstep::watch {

using shm::Clock;

class Inspector {
 public:
  Inspector(const std::vector<Member>& members, int rank, const Board& board, Courier* courier);

  /// Called on every beat during the lease. Returns the job's failure once that is certain.
  std::optional<Failure> inspect();
  /// Takes an answer or a goodbye. Any thread may call it.
  void hear(int from, Message message);
  /// The statuses of this host's ranks.
  std::vector<Status> local_statuses() const;

 private:
  struct Host {
    std::vector<int> ranks;
    size_t next = 0;  // the rank to ask: they take turns, so that one dead rank silences no host
    Clock::time_point asked;
    Clock::time_point answered;
    Clock::duration silence{};
  };
  struct Suspicion {
    uint64_t key = 0;
    Clock::time_point since;
    std::vector<uint64_t> ticks;
  };

  Snapshot snapshot(Clock::time_point now);
  void ask(const Snapshot& snapshot, Clock::time_point now, Clock::duration elapsed);
  bool confirmed(const Finding& finding, Clock::time_point now);
  void mention_slow_waits(const Snapshot& snapshot);

  const std::vector<Member>& members_;
  int host_;
  const Board& board_;
  Courier* courier_;
  std::chrono::duration<double> silence_limit_;
  std::chrono::duration<double> slow_limit_;

  std::mutex mutex_;
  std::vector<Host> hosts_;
  std::vector<Status> heard_;

  Clock::time_point last_inspection_;
  Suspicion suspicion_;
  std::pair<uint64_t, uint64_t> mentioned_;
};

}  // namespace lockstep::watch
