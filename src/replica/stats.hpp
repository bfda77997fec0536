// What synchronising has cost.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::replica {

struct Totals {
  uint64_t rounds = 0;
  uint64_t bytes = 0;  // of gradients averaged
  double reducing_seconds = 0;
  double waiting_seconds = 0;  // for other ranks to reach the close

  void add(const Totals& more) {
    rounds += more.rounds;
    bytes += more.bytes;
    reducing_seconds += more.reducing_seconds;
    waiting_seconds += more.waiting_seconds;
  }
};

struct Stats : Totals {
  uint64_t early_bytes = 0;           // the part that left while backward was still running
  std::map<int, double> waiting_for;  // seconds, by the rank that came last
  std::vector<std::string> unused;    // trainable parameters that no rank used in the last round
  std::optional<uint64_t> verified_round;
};

/// Of all replicas that this process has had.
Totals process_totals();

}  // namespace lockstep::replica
