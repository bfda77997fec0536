// Settings from the environment.
#pragma once

#include <chrono>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "watch/text.hpp"

namespace lockstep::watch {

/// Without surrounding spaces.
inline std::string trimmed(std::string text) {
  constexpr const char* kSpace = " \t\r\n";
  text.erase(text.find_last_not_of(kSpace) + 1);
  return text.erase(0, text.find_first_not_of(kSpace));
}

/// Trimmed. Empty if the variable is not set.
inline std::string setting(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return trimmed(value == nullptr ? "" : value);
}

inline std::chrono::duration<double> seconds_from(const char* variable, double otherwise) {
  const std::string text = setting(variable);
  if (text.empty()) {
    return std::chrono::duration<double>(otherwise);
  }
  std::istringstream stream(text);
  double seconds = 0;
  if (!(stream >> seconds) || !(stream >> std::ws).eof() || seconds <= 0) {
    throw std::invalid_argument(
        concat(variable, " has to be a positive number of seconds, not '", text, "'"));
  }
  return std::chrono::duration<double>(seconds);
}

/// A wait this long is mentioned.
inline auto slow_limit() { return seconds_from("LOCKSTEP_SLOW_SECONDS", 60); }
/// A host that has not answered for this long is lost.
inline auto silence_limit() { return seconds_from("LOCKSTEP_SILENCE_SECONDS", 3.5); }

}  // namespace lockstep::watch
