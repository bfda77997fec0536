#include "watch/signature.hpp"

#include "watch/text.hpp"

namespace lockstep::watch {

std::string Signature::describe() const {
  if (!title.empty()) {
    return title;
  }
  std::string arguments;
  const auto add = [&](const auto&... parts) {
    arguments += concat(arguments.empty() ? "" : ", ", parts...);
  };
  if (count >= 0) {
    add(dtype.text, '[', count, ']');
  } else if (!dtype.text.empty()) {
    add(dtype.text);
  }
  constexpr size_t kShown = 16;
  for (size_t i = 0; i < sizes.size() && i <= kShown; ++i) {
    add(i == 0 ? "sizes " : "", i < kShown ? concat(sizes[i]) : "...");
  }
  if (!reduce_op.text.empty()) {
    add(reduce_op.text);
  }
  if (!role.text.empty()) {
    add(role.text, '=', rank < 0 ? "any" : concat(rank));
  }
  if (tag != 0) {
    add("tag=", tag);
  }
  return concat(operation.text, '(', arguments, ')');
}

}  // namespace lockstep::watch
