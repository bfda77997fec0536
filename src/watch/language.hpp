// What the watch needs from the language that the user's program is written in.
#pragma once

#include <string>

#include "watch/status.hpp"

namespace lockstep::watch {

/// The defaults are those of C++. The Python bindings install their own.
class Language {
 public:
  Language() = default;
  Language(const Language&) = delete;
  Language& operator=(const Language&) = delete;
  virtual ~Language() = default;

  /// Where this thread is in the user's code, such as "train.py:61 in train_epoch".
  virtual std::string call_site() const { return {}; }
  /// Throws if the user has pressed Ctrl-C.
  virtual void check_interrupt() const {}
  [[noreturn]] virtual void raise(const Failure& failure) const;
};

const Language& language();
/// `replacement` must never be destroyed.
void set_language(const Language& replacement);

[[noreturn]] void raise(const Failure& failure);

}  // namespace lockstep::watch
