// Making the ranks' parameters and buffers equal, and saying so when their models are not.
#pragma once

#include <string>
#include <vector>

#include "replica/meeting.hpp"
#include "replica/parameters.hpp"

namespace lockstep::replica {

/// For ranks whose structure hashes differ. Names the first parameter that does.
[[noreturn]] void refuse_different_models(Meeting& meeting, const Parameters& parameters);

/// Gives these tensors the root's values. Those that have them already are not written to.
void follow(Meeting& meeting, const std::vector<at::Tensor>& tensors, int root);

/// Buffers are matched by name. One that is missing or shaped differently on some rank is a local
/// cache, and is left alone.
class Buffers {
 public:
  void assign(std::vector<Named> named);

  /// A hash of the names, shapes and dtypes.
  uint64_t structure() const;
  /// The buffers that all ranks have alike. `same` says that their structure hashes were equal.
  std::vector<const Named*> common(Meeting& meeting, bool same) const;

  /// Takes the root's values. A buffer that a live graph may have saved keeps its own for now.
  void follow(Meeting& meeting, bool same, int root);
  /// Writes values that `follow` put off: where nothing holds the buffer any more, or else if
  /// `insist`. Does not communicate.
  void catch_up(bool insist);
  bool behind() const { return !deferred_.empty(); }

 private:
  struct Deferred {
    const Named* buffer;
    at::Tensor own;  // if the buffer no longer equals this, it has moved on
    at::Tensor roots;
  };

  std::vector<Named> buffers_;
  uint64_t names_ = 0;
  std::vector<Deferred> deferred_;
};

}  // namespace lockstep::replica
