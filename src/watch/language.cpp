#include "watch/language.hpp"

#include <atomic>
#include <exception>

#include "lockstep/errors.hpp"
#include "watch/launcher.hpp"
#include "watch/text.hpp"

namespace lockstep::watch {
namespace {

std::atomic<const Language*>& installed() {
  static std::atomic<const Language*> current = new Language;
  return current;
}

}  // namespace

std::string Language::call_site() const {
  const std::source_location site = CallSite::current();
  if (site.line() == 0) {
    return {};
  }
  const std::string_view file = site.file_name();
  // Such as "void Trainer::fit(int)", or "main()::<lambda()>".
  std::string_view function = site.function_name();
  for (const std::string_view anonymous : {"{anonymous}::", "(anonymous namespace)::"}) {
    if (const size_t at = function.find(anonymous); at < function.find_first_of("(<") + 1) {
      function.remove_prefix(at + anonymous.size());
    }
  }
  function = function.substr(0, function.find('('));
  return printable(concat(file.substr(file.rfind('/') + 1), ':', site.line(), " in ",
                          function.substr(function.rfind(' ') + 1)));
}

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
  launcher::note_error(failure);
  language().raise(failure);
  std::terminate();  // the compiler does not trust [[noreturn]] on a virtual function
}

}  // namespace lockstep::watch
