#include "shm/bytes.hpp"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace lockstep::shm {

void copy_past_caches(std::byte* target, const std::byte* source, size_t length) {
  size_t done = 0;
#ifdef __x86_64__
  constexpr size_t kCacheLine = 64;
  if (length >= 64 * kCacheLine) {
    done = -reinterpret_cast<uintptr_t>(target) % kCacheLine;
    std::memcpy(target, source, done);
    for (; done + kCacheLine <= length; done += kCacheLine) {
      for (size_t part = 0; part < kCacheLine / sizeof(__m128i); ++part) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(target + done) + part,
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + done) + part));
      }
    }
    _mm_sfence();
  }
#endif
  std::memcpy(target + done, source + done, length - done);
}

}  // namespace lockstep::shm
