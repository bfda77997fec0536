// Settings from the environment.
#pragma once

#include <cstdlib>
#include <string>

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

}  // namespace lockstep::watch
