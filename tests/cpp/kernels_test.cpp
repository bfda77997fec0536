#include "shm/kernels.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "shm/bytes.hpp"
#include "shm/half.hpp"

namespace lockstep::shm {
namespace {

template <typename T>
std::vector<T> reduce(const std::vector<std::vector<T>>& inputs, Dtype dtype, ReduceOp op,
                      int divisor = 1) {
  std::vector<const std::byte*> sources;
  sources.reserve(inputs.size());
  for (const std::vector<T>& input : inputs) {
    sources.push_back(reinterpret_cast<const std::byte*>(input.data()));
  }
  std::vector<std::vector<T>> results;
  for (int set = 0; set <= static_cast<int>(best_instruction_set()); ++set) {
    std::vector<T>& result = results.emplace_back(inputs[0].size());
    Reduction(dtype, op, divisor, static_cast<InstructionSet>(set))(
        reinterpret_cast<std::byte*>(result.data()), sources, result.size() * sizeof(T));
    EXPECT_TRUE(
        std::ranges::equal(std::as_bytes(std::span(result)), std::as_bytes(std::span(results[0]))))
        << "instruction set " << set;
  }
  return results[0];
}

template <typename T>
void check_integers(Dtype dtype) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto check = [&](ReduceOp op, auto combine) {
    for (const size_t sources : {1, 2, 3, 5}) {
      std::vector inputs(sources, std::vector<T>(1100));
      for (std::vector<T>& input : inputs) {
        std::ranges::generate(input, [&] { return static_cast<T>(random()); });
      }
      std::vector<T> expected = inputs[0];
      for (size_t source = 1; source < sources; ++source) {
        std::ranges::transform(expected, inputs[source], expected.begin(),
                               [&](T a, T b) { return static_cast<T>(combine(a, b)); });
      }
      EXPECT_EQ(reduce(inputs, dtype, op), expected);
    }
  };
  check(ReduceOp::sum, std::plus<uint64_t>());
  check(ReduceOp::product, std::multiplies<uint64_t>());
  check(ReduceOp::min, std::ranges::min);
  check(ReduceOp::max, std::ranges::max);
  check(ReduceOp::bit_and, std::bit_and());
  check(ReduceOp::bit_or, std::bit_or());
  check(ReduceOp::bit_xor, std::bit_xor());
}

TEST(Kernels, IntegersAreExactAndWrapAround) {
  check_integers<int8_t>(Dtype::int8);
  check_integers<uint8_t>(Dtype::uint8);
  check_integers<int16_t>(Dtype::int16);
  check_integers<uint16_t>(Dtype::uint16);
  check_integers<int32_t>(Dtype::int32);
  check_integers<uint32_t>(Dtype::uint32);
  check_integers<int64_t>(Dtype::int64);
  check_integers<uint64_t>(Dtype::uint64);
}

TEST(Kernels, ASumOfBoolsIsStillABool) {
  const std::vector<std::vector<uint8_t>> inputs{{0, 1, 1}, {0, 0, 1}};
  EXPECT_EQ(reduce(inputs, Dtype::boolean, ReduceOp::sum), (std::vector<uint8_t>{0, 1, 1}));
}

TEST(Kernels, MinAndMaxPassNanOnFromAnyRank) {
  const double nan = std::numeric_limits<double>::quiet_NaN();
  for (const ReduceOp op : {ReduceOp::min, ReduceOp::max}) {
    for (const double value :
         reduce<double>({{nan, 1, 2}, {3, nan, 4}, {5, 6, nan}}, Dtype::float64, op)) {
      EXPECT_TRUE(std::isnan(value));
    }
  }
}

TEST(Kernels, BitwiseOperationsOnFloatsAreRefused) {
  EXPECT_THROW(Reduction(Dtype::float32, ReduceOp::bit_or), std::invalid_argument);
}

TEST(Kernels, HalfPrecisionAccumulatesInFloat) {
  const auto one = [](uint16_t bits) { return std::vector<uint16_t>(70, bits); };
  const auto half = [&](float value) { return one(Float16::store(value)); };
  const auto brain = [&](float value) { return one(BFloat16::store(value)); };
  EXPECT_EQ(reduce<uint16_t>({half(2048), half(1), half(1)}, Dtype::float16, ReduceOp::sum),
            half(2050));
  EXPECT_EQ(reduce<uint16_t>({brain(256), brain(1), brain(1)}, Dtype::bfloat16, ReduceOp::sum),
            brain(258));
  EXPECT_EQ(reduce<uint16_t>({half(60000), half(60000)}, Dtype::float16, ReduceOp::sum, 2),
            half(60000));
}

TEST(Kernels, Float16HasTheSameBitsOnEveryInstructionSet) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<uint16_t> every(0x10003);
  std::iota(every.begin(), every.end(), 0);
  std::vector<uint16_t> finite(every.size());
  std::ranges::generate(finite, [&] { return random() & 0xfbff; });
  for (const ReduceOp op : {ReduceOp::sum, ReduceOp::product, ReduceOp::min, ReduceOp::max}) {
    reduce<uint16_t>({every, finite}, Dtype::float16, op);
    reduce<uint16_t>({finite, every, finite}, Dtype::float16, op, 3);
  }
  EXPECT_EQ(reduce<uint16_t>({finite, finite}, Dtype::float16, ReduceOp::sum, 2), finite);
}

TEST(Bytes, ACopyPastTheCachesTakesAnyAlignment) {
  std::vector<uint8_t> source(9000);
  std::iota(source.begin(), source.end(), 1);
  for (size_t offset = 0; offset < 130; ++offset) {
    const size_t length = 4090 + 7 * offset;
    std::vector<uint8_t> expected(source.size());
    std::vector<uint8_t> target = expected;
    std::copy_n(&source[3], length, &expected[offset]);
    Bytes(&target[offset], length).copy_from(Bytes(&source[3], length), Copy::past_caches);
    ASSERT_EQ(target, expected);
  }
}

/// Every finite value comes back as it is, and what lies between two goes to the nearer or even
/// one.
template <typename Format>
void check_rounding(uint16_t infinity) {
  for (uint16_t bits = 0; bits < infinity; ++bits) {
    const float low = Format::load(bits);
    const float high = Format::load(bits + 1);
    ASSERT_LT(low, high);
    ASSERT_EQ(Format::store(low), bits);
    ASSERT_EQ(Format::store(-low), bits | 0x8000);
    const float middle =
        low + (bits + 1 < infinity ? high - low : low - Format::load(bits - 1)) / 2;
    ASSERT_EQ(Format::store(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(Format::store(middle), bits + bits % 2);
    ASSERT_EQ(Format::store(std::nextafter(middle, high)), bits + 1);
  }
  EXPECT_TRUE(std::isinf(Format::load(infinity)));
  EXPECT_EQ(Format::store(std::numeric_limits<float>::infinity()), infinity);
  EXPECT_TRUE(std::isnan(Format::load(Format::store(std::numeric_limits<float>::quiet_NaN()))));
}

TEST(Half, RoundsToNearestEven) {
  EXPECT_EQ(Float16::load(0x3c00), 1);
  EXPECT_EQ(Float16::load(0x7bff), 65504);
  EXPECT_EQ(Float16::load(1), 0x1p-24F);
  EXPECT_EQ(BFloat16::load(0x3f80), 1);
  check_rounding<Float16>(0x7c00);
  check_rounding<BFloat16>(0x7f80);
}

}  // namespace
}  // namespace lockstep::shm
