// A string of bytes that may be scattered over memory, such as all of a model's gradients.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

namespace lockstep::shm {

enum class Copy : uint8_t { cached, past_caches };

/// Spares the processor reading the target first. The two must not overlap.
void copy_past_caches(std::byte* target, const std::byte* source, size_t length);

/// A view: it owns neither the memory nor the list of pieces.
class Bytes {
 public:
  struct Piece {
    std::byte* data;
    size_t end;  // position just past this piece, in the whole string
  };

  Bytes() = default;
  Bytes(void* data, size_t size) : data_(static_cast<std::byte*>(data)), size_(size) {}
  explicit Bytes(std::span<const Piece> pieces)
      : size_(pieces.empty() ? 0 : pieces.back().end), pieces_(pieces) {}

  /// The place of a result that this rank does not want.
  static Bytes discard(size_t size) { return {nullptr, size}; }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  bool discarded() const { return data_ == nullptr && pieces_.empty(); }

  /// The part that exists of the `size` bytes from `offset` on.
  Bytes slice(size_t offset, size_t size) const {
    Bytes part = *this;
    offset = std::min(offset, size_);
    part.start_ += offset;
    part.size_ = std::min(size, size_ - offset);
    return part;
  }

  /// Consecutive parts of these sizes, each times `unit`.
  template <typename Sizes>
  std::vector<Bytes> split(const Sizes& sizes, size_t unit = 1) const {
    std::vector<Bytes> parts;
    parts.reserve(sizes.size());
    size_t offset = 0;
    for (const size_t size : sizes) {
      parts.push_back(slice(offset, size * unit));
      offset += size * unit;
    }
    return parts;
  }

  /// Calls `visit(address, position, length)` for each run of adjacent bytes.
  template <typename Visit>
  void each(Visit&& visit) const {
    if (size_ == 0 || discarded()) {
      return;
    }
    if (pieces_.empty()) {
      visit(data_ + start_, size_t{0}, size_);
      return;
    }
    auto piece = std::ranges::upper_bound(pieces_, start_, {}, &Piece::end);
    for (size_t done = 0; done < size_; ++piece) {
      const size_t begin = piece == pieces_.begin() ? 0 : std::prev(piece)->end;
      const size_t length = std::min(piece->end - start_, size_) - done;
      visit(piece->data + (start_ + done - begin), done, length);
      done += length;
    }
  }

  /// The address of the bytes if they are all adjacent, otherwise null.
  std::byte* contiguous() const {
    std::byte* whole = nullptr;
    each([&](std::byte* data, size_t, size_t length) { whole = length == size_ ? data : nullptr; });
    return whole;
  }

  void copy_to(std::byte* target) const {
    each([&](std::byte* data, size_t at, size_t length) { move(target + at, data, length); });
  }
  void copy_from(const std::byte* source, Copy how = Copy::cached) const {
    each([&](std::byte* data, size_t at, size_t length) { move(data, source + at, length, how); });
  }
  void copy_from(const Bytes& source, Copy how = Copy::cached) const {
    source.each([&](std::byte* data, size_t at, size_t n) { slice(at, n).copy_from(data, how); });
  }

 private:
  static void move(std::byte* target, const std::byte* source, size_t length,
                   Copy how = Copy::cached) {
    if (target != source) {
      how == Copy::cached ? void(std::memmove(target, source, length))
                          : copy_past_caches(target, source, length);
    }
  }

  std::byte* data_ = nullptr;
  size_t start_ = 0;
  size_t size_ = 0;
  std::span<const Piece> pieces_;
};

/// Joins byte strings end to end without copying them.
class Chain {
 public:
  Chain() = default;
  explicit Chain(std::span<const Bytes> parts) {
    for (const Bytes& part : parts) {
      append(part);
    }
  }

  void append(const Bytes& part) {
    part.each([&](std::byte* data, size_t, size_t length) {
      size_ += length;
      if (data == tail_) {
        pieces_.back().end = size_;
      } else {
        pieces_.push_back({data, size_});
      }
      tail_ = data + length;
    });
  }

  /// Valid until the chain changes.
  Bytes bytes() const { return Bytes(pieces_); }

 private:
  std::vector<Bytes::Piece> pieces_;
  size_t size_ = 0;
  std::byte* tail_ = nullptr;
};

}  // namespace lockstep::shm
