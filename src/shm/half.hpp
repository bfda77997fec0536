// The two 16-bit float formats, converted without branches so that loops over them vectorise.
#pragma once

#include <bit>
#include <cstdint>

namespace lockstep::shm {

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;

  static float load(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

  static uint16_t store(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return static_cast<uint16_t>((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : nearest_even);
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Wide = float;

  // These give the bits that the processors' own conversions do.
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static float load(uint16_t bits) {
    const uint32_t sign = (uint32_t{bits} & 0x8000) << 16;
    const uint32_t rest = uint32_t{bits} & 0x7fff;
    const uint32_t normal = (rest << 13) + (rest >= 0x7c00 ? 2 * kRebias : kRebias);
    const float subnormal = static_cast<float>(static_cast<int32_t>(rest)) * 0x1p-24F;
    return std::bit_cast<float>(sign |
                                (rest < 0x400 ? std::bit_cast<uint32_t>(subnormal) : normal));
  }

  static uint16_t store(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t rest = bits & 0x7fffffff;
    // Floats near 0.5 are spaced like half's subnormals, so adding 0.5 does the rounding.
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(rest) + 0.5F) - std::bit_cast<uint32_t>(0.5F);
    const uint32_t normal = (rest - kRebias + 0xfff + ((rest >> 13) & 1)) >> 13;
    uint32_t result = rest < std::bit_cast<uint32_t>(0x1p-14F) ? subnormal : normal;
    result = rest >= std::bit_cast<uint32_t>(0x1p16F) ? 0x7c00 : result;
    result = rest > 0x7f800000 ? 0x7e00 | ((rest >> 13) & 0x3ff) : result;
    return static_cast<uint16_t>(result | ((bits >> 16) & 0x8000));
  }
};

}  // namespace lockstep::shm
