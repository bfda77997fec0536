// Vectorised reductions, compiled for several instruction sets and chosen at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

namespace lockstep::shm {

enum class Dtype : uint8_t {
  boolean,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
};

enum class ReduceOp : uint8_t { sum, product, min, max, bit_and, bit_or, bit_xor };

enum class InstructionSet : uint8_t { baseline, avx2, avx512 };

/// The widest one that this processor has.
InstructionSet best_instruction_set();

/// Combines arrays element by element, in the order given, to the same bits on any processor.
/// Half precision accumulates in float, integers wrap around, and min and max pass NaN on.
class Reduction {
 public:
  /// A floating-point sum is divided by `divisor`. Throws for bitwise operations on floats.
  Reduction(Dtype dtype, ReduceOp op, int divisor = 1, InstructionSet set = best_instruction_set());

  /// Reads `bytes` bytes of each source. `target` may be one of the sources exactly.
  void operator()(std::byte* target, std::span<const std::byte* const> sources,
                  size_t bytes) const {
    kernel_(target, sources, bytes, divisor_);
  }

  bool divides() const { return divisor_ != 1; }

  /// The same in two stages, the second of which combines results of the first. Dividing comes
  /// last, which is more exact, unless a partial sum could overflow.
  std::pair<Reduction, Reduction> stages() const {
    std::pair both(*this, *this);
    (narrow_ ? both.second : both.first).divisor_ = 1;
    return both;
  }

  using Kernel = void (*)(std::byte*, std::span<const std::byte* const>, size_t, int);

 private:
  Kernel kernel_;
  int divisor_;
  bool narrow_;
};

}  // namespace lockstep::shm
