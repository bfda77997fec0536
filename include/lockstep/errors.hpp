// What Lockstep throws when the ranks of a job do not work together.
#pragma once

#include <stdexcept>

namespace lockstep {

/// The message says what each rank was doing, where, and what to change.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Ranks made calls, or wrapped models, that do not fit together.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// Ranks wait for each other, and none of them can go on.
class DeadlockError : public Error {
 public:
  using Error::Error;
};

/// A rank that others need has died, left, or become unreachable.
class PeerLostError : public Error {
 public:
  using Error::Error;
};

/// The ranks' copies of a model are no longer equal.
class DivergenceError : public Error {
 public:
  using Error::Error;
};

}  // namespace lockstep
