// Hashes that are equal on all ranks.
#pragma once

#include <bit>
#include <cstdint>
#include <ranges>
#include <string_view>
#include <type_traits>

namespace lockstep::watch {

/// Hashes numbers, enums, strings, and ranges of those.
class Hash {
 public:
  template <typename... Values>
  explicit Hash(const Values&... values) {
    add(values...);
  }

  template <typename... Values>
  Hash& add(const Values&... values) {
    (mix(values), ...);
    return *this;
  }

  uint64_t value() const { return value_; }

 private:
  template <typename T>
  void mix(const T& value) {
    if constexpr (std::is_convertible_v<const T&, std::string_view>) {
      mix(std::hash<std::string_view>()(value));
    } else if constexpr (std::ranges::range<T>) {
      mix(std::ranges::size(value));
      for (const auto& element : value) {
        mix(element);
      }
    } else if constexpr (std::is_floating_point_v<T>) {
      mix(std::bit_cast<uint64_t>(static_cast<double>(value)));
    } else {
      // Both steps can be undone, so a change in any one value changes the hash.
      value_ = (value_ ^ static_cast<uint64_t>(value)) * 0x9e3779b97f4a7c15;
      value_ ^= value_ >> 29;
    }
  }

  uint64_t value_ = 1;
};

}  // namespace lockstep::watch
