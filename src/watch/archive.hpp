// Records as bytes, for another process of the same build. A record lists its members in
// `static auto fields(auto& self) { return std::tie(...); }`.
#pragma once

#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

namespace lockstep::watch {

template <typename T>
void encode_into(std::string& bytes, const T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (requires { T::fields(value); }) {
    std::apply([&](const auto&... field) { (encode_into(bytes, field), ...); }, T::fields(value));
  } else {
    encode_into(bytes, value.size());
    for (const auto& element : value) {
      encode_into(bytes, element);
    }
  }
}

template <typename T>
void decode_from(std::string_view& bytes, T& value) {
  const auto need = [&](size_t size) {
    if (size > bytes.size()) {
      throw std::runtime_error("lockstep received a damaged message from another rank");
    }
    return size;
  };
  if constexpr (std::is_trivially_copyable_v<T>) {
    std::memcpy(&value, bytes.data(), need(sizeof value));
    bytes.remove_prefix(sizeof value);
  } else if constexpr (requires { T::fields(value); }) {
    std::apply([&](auto&... field) { (decode_from(bytes, field), ...); }, T::fields(value));
  } else {
    size_t size = 0;
    decode_from(bytes, size);
    value.resize(need(size));
    for (auto& element : value) {
      decode_from(bytes, element);
    }
  }
}

template <typename T>
std::string encode(const T& value) {
  std::string bytes;
  encode_into(bytes, value);
  return bytes;
}

template <typename T>
T decode(std::string_view bytes) {
  T value{};
  decode_from(bytes, value);
  return value;
}

}  // namespace lockstep::watch
