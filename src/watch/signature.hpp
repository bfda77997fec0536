// What ranks must agree on when they make a call together.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "watch/hash.hpp"

namespace lockstep::watch {

/// A string literal, hashed by the compiler so that comparing signatures costs nothing.
struct Word {
  constexpr Word() = default;
  consteval Word(const char* literal) : text(literal) {
    for (const char letter : text) {
      hash = hash * 131 + static_cast<unsigned char>(letter);
    }
  }

  std::string_view text;
  uint64_t hash = 0;
};

/// The operation of the calls that close a round.
inline constexpr Word kRound = "gradient round";

struct Signature {
  Word operation;
  Word dtype{};
  int64_t count = -1;            // elements, if the call has one size
  std::vector<int64_t> sizes{};  // elements, if it has several
  Word reduce_op{};
  Word role{};  // what `rank` is to the call: "src" or "dst". Only shown.
  int rank = -1;
  int tag = 0;          // only shown: it is what pairs a send with its receive
  uint64_t detail = 0;  // a hash of anything else that must be equal

  /// For calls that the user did not spell out. Shown in place of the above, and not compared.
  std::string title{};
  /// A bucket: nobody may ever come to need it, and it may give way to another rank's call.
  bool early = false;
  /// Of a rank that has run out of data inside join(). Only for the advice.
  bool joined = false;

  uint64_t hash() const {
    // Apart, so that the processor can work on all at once.
    return Hash(operation.hash, dtype.hash).value() + 3 * Hash(count, reduce_op.hash).value() +
           5 * Hash(rank, detail).value() + 7 * Hash(sizes).value();
  }
  /// Such as "all_reduce(float32[1], SUM)".
  std::string describe() const;
};

}  // namespace lockstep::watch
