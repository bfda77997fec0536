#include "watch/language.hpp"

#include <atomic>
#include <exception>

#include "lockstep/errors.hpp"

namespace lockstep::watch {
namespace {

std::atomic<const Language*>& installed() {
  static std::atomic<const Language*> current = new Language;
  return current;
}

}  // namespace

void Language::raise(const Failure& failure) const {
  switch (failure.fault) {
    case Fault::mismatch: throw MismatchError(failure.report);
    case Fault::deadlock: throw DeadlockError(failure.report);
    case Fault::peer_lost: throw PeerLostError(failure.report);
    case Fault::divergence: throw DivergenceError(failure.report);
    default: throw Error(failure.report);
  }
}

const Language& language() { return *installed(); }

void set_language(const Language& replacement) { installed() = &replacement; }

void raise(const Failure& failure) {
  language().raise(failure);
  std::terminate();  // the compiler does not trust [[noreturn]] on a virtual function
}

}  // namespace lockstep::watch
