// What the watch needs from the language that the user's program is written in.
#pragma once

#include <source_location>
#include <string>
#include <utility>

#include "watch/status.hpp"

namespace lockstep::watch {

/// While it lives, this is where the thread is in a C++ user's code.
class CallSite {
 public:
  explicit CallSite(std::source_location site) : outer_(std::exchange(current(), site)) {}
  CallSite(const CallSite&) = delete;
  CallSite& operator=(const CallSite&) = delete;
  ~CallSite() { current() = outer_; }

  static std::source_location& current() {
    constinit thread_local std::source_location site;
    return site;
  }

 private:
  std::source_location outer_;
};

/// The defaults are those of C++. The Python bindings install their own.
class Language {
 public:
  Language() = default;
  Language(const Language&) = delete;
  Language& operator=(const Language&) = delete;
  virtual ~Language() = default;

  /// Where this thread is in the user's code, such as "train.py:61 in train_epoch".
  virtual std::string call_site() const;
  /// Throws if the user has pressed Ctrl-C.
  virtual void check_interrupt() const {}
  [[noreturn]] virtual void raise(const Failure& failure) const;
};

const Language& language();
/// `replacement` must never be destroyed.
void set_language(const Language& replacement);

/// Also tells the launcher.
[[noreturn]] void raise(const Failure& failure);

}  // namespace lockstep::watch
