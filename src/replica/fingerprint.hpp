// Noticing that the replicas have drifted apart, at a cost that does not show in a step.
//
// Each round compares a hash of one window of the parameters' memory, and the window moves on. The
// hash is taken right after the optimizer's step, so that a passing perturbation does not count. A
// difference is only a suspicion: it is an error if the parameters also differ at the close.
//
// A device sums the window itself, and the sum is looked at a round late, when it has long arrived.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "replica/meeting.hpp"
#include "replica/parameters.hpp"

namespace lockstep::replica {

inline constexpr const char* kAverageFirst =
    "Run the last backward pass before each step outside no_sync(), and either through the wrapper "
    "or in train() mode.";
inline constexpr const char* kStepTheScheduler =
    "Step the scheduler on every rank, and give it the same metric on all.";

class Fingerprint {
 public:
  /// This rank's part in a round's comparison.
  struct Print {
    uint64_t hash = 0;
    uint64_t rates = 0;
    uint64_t round = 0;  // that the hash was taken after
    bool taken = false;
    bool on_its_way = false;
    bool exempt = false;
  };

  /// What this rank knows about how a difference came to be.
  enum class Cause : uint8_t { unknown, unaveraged_step, no_round, step_in_backward };

  Fingerprint();

  /// False under LOCKSTEP_DIVERGENCE=off, and while the replicas differ on purpose.
  bool active() const { return mode_ != Mode::off && !exempt_; }
  /// The replicas differ on purpose until they are next known to be equal.
  void exempt() { exempt_ = true; }
  void suspect(Cause cause) { cause_ = cause; }

  void set_late(bool late) { late_ = late; }

  /// An optimizer is known by the first parameter that it holds.
  void after_step(const Parameters& parameters, uint64_t round, size_t optimizer,
                  std::vector<double> rates);
  /// `round` is the last one that has closed.
  Print print(const Parameters& parameters, uint64_t round);
  /// Throws on all ranks, or warns. With a communication hook, the replicas differ on purpose if
  /// the gradients that it gave do.
  void compare(Meeting& meeting, const Parameters& parameters, const std::vector<Print>& prints,
               bool hooked);

  /// Compares all parameters, and `buffers`, in full. Throws if they differ, unless this is a
  /// `routine` check and the user has asked for a warning.
  void verify(Meeting& meeting, const Parameters& parameters,
              const std::vector<const Named*>& buffers, uint64_t round, bool routine);
  /// All parameters are known to be equal after this round.
  void reset(uint64_t round);

  /// The last round after which every parameter has been seen to be equal.
  std::optional<uint64_t> verified() const;

 private:
  enum class Mode : uint8_t { error, warn, off };
  struct Window;
  struct Sample {
    uint64_t round;
    uint64_t hash = 0;
    at::Tensor sum{};  // in its place, if it comes late
    comm::Marker summed{};
  };

  std::vector<double> rates() const;
  Window window(const Parameters& parameters, uint64_t round) const;
  void take(const Parameters& parameters, uint64_t round);
  void judge(Meeting& meeting, const std::vector<Named>& tensors,
             std::optional<uint64_t> equal_after, uint64_t round, bool routine);
  std::string explain(Meeting& meeting) const;

  Mode mode_ = Mode::error;
  bool exempt_ = false;
  Cause cause_ = Cause::unknown;
  bool late_ = false;
  std::optional<Sample> sample_;
  size_t cursor_ = 0;      // the next window
  uint64_t compared_ = 0;  // the round after which the last comparison was taken
  uint64_t stepped_ = 0;   // the round that the last optimizer step followed
  uint64_t steps_ = 0;
  std::vector<std::optional<uint64_t>> equal_after_;  // by window
  std::map<size_t, std::vector<double>> rates_;       // by optimizer
  std::vector<double> unequal_rates_;                 // this rank's, when the ranks' first differed
  uint64_t unequal_after_ = 0;                        // the round that the step with those followed
};

}  // namespace lockstep::replica
