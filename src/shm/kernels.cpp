#include "shm/kernels.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>
#include <type_traits>

#include "shm/half.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace lockstep::shm {
namespace {

using Sources = std::span<const std::byte* const>;

template <typename T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static T load(T value) { return value; }
  static T store(T value) { return value; }
};

template <ReduceOp op, typename T>
T combine(T a, T b) {
  if constexpr (op == ReduceOp::sum) {
    return static_cast<T>(a + b);
  } else if constexpr (op == ReduceOp::product) {
    return static_cast<T>(1U * a * b);  // keeps uint16 from being promoted to a signed int
  } else if constexpr (op == ReduceOp::min) {
    return b < a || b != b ? b : a;  // NOLINT(misc-redundant-expression): true for NaN
  } else if constexpr (op == ReduceOp::max) {
    return b > a || b != b ? b : a;  // NOLINT(misc-redundant-expression)
  } else if constexpr (op == ReduceOp::bit_and) {
    return a & b;
  } else if constexpr (op == ReduceOp::bit_or) {
    return a | b;
  } else {
    return a ^ b;
  }
}

#ifdef __x86_64__
/// float16 by the processor's own conversions, which compilers do not use in a loop by themselves.
struct F16c : Float16 {
  static constexpr size_t kLanes = 8;

  [[gnu::target("f16c")]] static void load_lanes(const uint16_t* in, float* out) {
    _mm256_storeu_ps(out, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(in))));
  }
  [[gnu::target("f16c")]] static void store_lanes(const float* in, uint16_t* out) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out),
                     _mm256_cvtps_ph(_mm256_loadu_ps(in), _MM_FROUND_TO_NEAREST_INT));
  }
};
#endif

/// Reduces as many elements as fill whole vectors, and returns their number.
template <typename Format, ReduceOp op, typename Finish>
size_t reduce_lanes(uint16_t* out, Sources sources, size_t count, Finish finish) {
  size_t done = 0;
  for (; done + Format::kLanes <= count; done += Format::kLanes) {
    std::array<float, Format::kLanes> sum;
    std::array<float, Format::kLanes> next;
    Format::load_lanes(reinterpret_cast<const uint16_t*>(sources[0]) + done, sum.data());
    for (const std::byte* source : sources.subspan(1)) {
      Format::load_lanes(reinterpret_cast<const uint16_t*>(source) + done, next.data());
#pragma omp simd
      for (size_t i = 0; i < sum.size(); ++i) {
        sum[i] = combine<op>(sum[i], next[i]);
      }
    }
#pragma omp simd
    for (size_t i = 0; i < sum.size(); ++i) {
      sum[i] = finish(sum[i]);
    }
    Format::store_lanes(sum.data(), out + done);
  }
  return done;
}

/// Two sources go straight to the target. More are summed in blocks that stay in the L1 cache.
template <typename Format, ReduceOp op, typename Finish>
void reduce_with(std::byte* target, Sources sources, size_t bytes, Finish finish) {
  using Stored = Format::Stored;
  size_t done = 0;
  if constexpr (requires { Format::kLanes; }) {
    done = reduce_lanes<Format, op>(reinterpret_cast<Stored*>(target), sources,
                                    bytes / sizeof(Stored), finish);
  }
  const size_t count = bytes / sizeof(Stored) - done;
  auto* out = reinterpret_cast<Stored*>(target) + done;
  const auto source = [&](size_t index) {
    return reinterpret_cast<const Stored*>(sources[index]) + done;
  };
  if (sources.size() == 2) {
    const Stored* a = source(0);
    const Stored* b = source(1);
#pragma omp simd
    for (size_t i = 0; i < count; ++i) {
      out[i] = Format::store(finish(combine<op>(Format::load(a[i]), Format::load(b[i]))));
    }
    return;
  }
  std::array<typename Format::Wide, 512> block;
  for (size_t start = 0; start < count; start += block.size()) {
    const size_t length = std::min(block.size(), count - start);
    const Stored* in = source(0) + start;
    for (size_t i = 0; i < length; ++i) {
      block[i] = Format::load(in[i]);
    }
    for (size_t index = 1; index < sources.size(); ++index) {
      in = source(index) + start;
      for (size_t i = 0; i < length; ++i) {
        block[i] = combine<op>(block[i], Format::load(in[i]));
      }
    }
    for (size_t i = 0; i < length; ++i) {
      out[start + i] = Format::store(finish(block[i]));
    }
  }
}

template <typename Format, ReduceOp op>
void reduce(std::byte* target, Sources sources, size_t bytes, int divisor) {
  using Wide = Format::Wide;
  if constexpr (op == ReduceOp::sum && std::is_floating_point_v<Wide>) {
    const auto by = static_cast<Wide>(divisor);
    if (std::has_single_bit(static_cast<unsigned>(divisor))) {  // exact, and much faster
      reduce_with<Format, op>(target, sources, bytes,
                              [factor = 1 / by](Wide sum) { return sum * factor; });
    } else {
      reduce_with<Format, op>(target, sources, bytes, [by](Wide sum) { return sum / by; });
    }
  } else {
    reduce_with<Format, op>(target, sources, bytes, [](Wide value) { return value; });
  }
}

// `flatten` inlines the whole kernel, which is thereby compiled for the wrapper's instruction set.
template <Reduction::Kernel kernel, typename... Args>
[[gnu::flatten]] void on_baseline(Args... args) {
  kernel(args...);
}

#ifdef __x86_64__
template <Reduction::Kernel kernel, typename... Args>
[[gnu::flatten, gnu::target("avx2,f16c")]] void on_avx2(Args... args) {
  kernel(args...);
}

template <Reduction::Kernel kernel, typename... Args>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl,f16c")]] void on_avx512(
    Args... args) {
  kernel(args...);
}
#endif

template <typename Format, ReduceOp op>
Reduction::Kernel compiled_for([[maybe_unused]] InstructionSet set) {
#ifdef __x86_64__
  using Native = std::conditional_t<std::is_same_v<Format, Float16>, F16c, Format>;
  if (set == InstructionSet::avx512) {
    return on_avx512<reduce<Native, op>>;
  }
  if (set == InstructionSet::avx2) {
    return on_avx2<reduce<Native, op>>;
  }
#endif
  return on_baseline<reduce<Format, op>>;
}

/// Signed integers are added and multiplied as `Arithmetic`, their unsigned twin, which may wrap.
template <typename Format, typename Arithmetic = Format>
Reduction::Kernel kernel_for(ReduceOp op, InstructionSet set) {
  switch (op) {
    case ReduceOp::sum: return compiled_for<Arithmetic, ReduceOp::sum>(set);
    case ReduceOp::product: return compiled_for<Arithmetic, ReduceOp::product>(set);
    case ReduceOp::min: return compiled_for<Format, ReduceOp::min>(set);
    case ReduceOp::max: return compiled_for<Format, ReduceOp::max>(set);
    default: break;
  }
  if (std::is_floating_point_v<typename Format::Wide>) {
    throw std::invalid_argument("BAND, BOR and BXOR need an integer or bool tensor");
  }
  switch (op) {
    case ReduceOp::bit_and: return compiled_for<Plain<uint8_t>, ReduceOp::bit_and>(set);
    case ReduceOp::bit_or: return compiled_for<Plain<uint8_t>, ReduceOp::bit_or>(set);
    default: return compiled_for<Plain<uint8_t>, ReduceOp::bit_xor>(set);
  }
}

template <typename T>
Reduction::Kernel integer_kernel(ReduceOp op, InstructionSet set) {
  return kernel_for<Plain<T>, Plain<std::make_unsigned_t<T>>>(op, set);
}

Reduction::Kernel select(Dtype dtype, ReduceOp op, InstructionSet set) {
  switch (dtype) {
    case Dtype::boolean:
      return integer_kernel<uint8_t>(op == ReduceOp::sum ? ReduceOp::max : op, set);
    case Dtype::int8: return integer_kernel<int8_t>(op, set);
    case Dtype::uint8: return integer_kernel<uint8_t>(op, set);
    case Dtype::int16: return integer_kernel<int16_t>(op, set);
    case Dtype::uint16: return integer_kernel<uint16_t>(op, set);
    case Dtype::int32: return integer_kernel<int32_t>(op, set);
    case Dtype::uint32: return integer_kernel<uint32_t>(op, set);
    case Dtype::int64: return integer_kernel<int64_t>(op, set);
    case Dtype::uint64: return integer_kernel<uint64_t>(op, set);
    case Dtype::float16: return kernel_for<Float16>(op, set);
    case Dtype::bfloat16: return kernel_for<BFloat16>(op, set);
    case Dtype::float32: return kernel_for<Plain<float>>(op, set);
    default: return kernel_for<Plain<double>>(op, set);
  }
}

}  // namespace

InstructionSet best_instruction_set() {
#ifdef __x86_64__
  unsigned features = 0;
  unsigned unused = 0;
  static const bool f16c =
      __get_cpuid(1, &unused, &unused, &features, &unused) != 0 && (features & bit_F16C) != 0;
  if (!f16c) {
    return InstructionSet::baseline;
  }
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return InstructionSet::avx512;
  }
  if (__builtin_cpu_supports("avx2")) {
    return InstructionSet::avx2;
  }
#endif
  return InstructionSet::baseline;
}

Reduction::Reduction(Dtype dtype, ReduceOp op, int divisor, InstructionSet set)
    : kernel_(select(dtype, op, set)), divisor_(divisor), narrow_(dtype == Dtype::float16) {}

}  // namespace lockstep::shm
