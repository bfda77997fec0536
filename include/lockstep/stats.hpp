// What synchronising a model has cost.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// One rank's figures since the model was wrapped.
struct Stats {
  uint64_t rounds = 0;
  /// Of gradients averaged.
  uint64_t bytes = 0;
  /// The part of them that left while backward was still running.
  uint64_t early_bytes = 0;
  double reducing_seconds = 0;
  /// For other ranks to finish their backward.
  double waiting_seconds = 0;
  /// The same, by the rank that came last.
  std::map<int, double> waiting_for{};
  /// Trainable parameters that got a gradient on no rank in the last round.
  std::vector<std::string> unused_parameters{};
  /// The last round after which all parameters have been found equal on all ranks.
  std::optional<uint64_t> verified_round{};
  /// False while the replicas are taken to differ on purpose, and so are not compared.
  bool comparing = true;
};

/// Prints a table, without a last newline.
std::ostream& operator<<(std::ostream& out, const Stats& stats);

}  // namespace lockstep
