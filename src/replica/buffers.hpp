// Keeping a model's buffers at rank 0's values.
#pragma once

#include <vector>

#include "replica/meeting.hpp"
#include "replica/parameters.hpp"

namespace lockstep::replica {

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

  /// Returns where to put the root's values.
  const at::Tensor& defer(const Named& buffer);

  std::vector<Named> buffers_;
  uint64_t names_ = 0;
  std::vector<Deferred> deferred_;
};

}  // namespace lockstep::replica
