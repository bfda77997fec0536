#include "watch/text.hpp"

#include <algorithm>
#include <cctype>
#include <iomanip>

namespace lockstep::watch {

std::string name_ranks(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    last = last - first >= 3 ? last : first;
    text += first == 0 ? "" : last + 1 == ranks.size() ? " and " : ", ";
    text += last > first ? concat(ranks[first], '-', ranks[last]) : concat(ranks[first]);
    first = last + 1;
  }
  return text;
}

std::string printable(std::string_view text) {
  std::string shown;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto byte = [&](size_t ahead) -> unsigned {
      return at + ahead < text.size() ? static_cast<unsigned char>(text[at + ahead]) : 0;
    };
    // The code of a character of UTF-8 whose first byte is one that controls have.
    const size_t more = byte(0) == 0xc2 ? 1 : byte(0) == 0xe2 ? 2 : 0;
    const unsigned code = more == 0   ? byte(0)
                          : more == 1 ? byte(1)
                                      : 0x2000 | (byte(1) & 0x3f) << 6 | (byte(2) & 0x3f);
    const bool control = code < 0x20 || code == 0x7f || (more == 1 && code < 0xa0);
    const bool layout = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    if (control || layout) {
      shown += concat(layout ? "\\u" : "\\x", std::hex, std::setw(2), std::setfill('0'), code);
      at += more;
    } else {
      shown += text[at];
    }
  }
  return shown;
}

std::string capitalized(std::string text) {
  text[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(text[0])));
  return text;
}

std::string tabulate(const std::vector<Row>& rows) {
  std::vector<std::pair<const Row*, std::vector<int>>> lines;
  for (const Row& row : rows) {
    auto same = std::ranges::find_if(lines, [&](const auto& line) {
      return line.first->what == row.what && line.first->site == row.site;
    });
    (same == lines.end() ? lines.emplace_back(&row, std::vector<int>()) : *same)
        .second.push_back(row.rank);
  }
  // One or two ranks are spelled out, so that a search for "rank 1" finds that rank's line.
  std::vector<std::pair<std::string, const Row*>> named;
  size_t name_width = 0;
  size_t what_width = 0;
  for (const auto& [row, ranks] : lines) {
    for (size_t i = 0; i < (ranks.size() <= 2 ? ranks.size() : 1); ++i) {
      named.emplace_back(name_ranks(ranks.size() <= 2 ? std::vector{ranks[i]} : ranks), row);
      name_width = std::max(name_width, named.back().first.size());
    }
    what_width = std::max(what_width, row->site.empty() ? 0 : row->what.size());
  }
  std::ostringstream text;
  for (const auto& [name, row] : named) {
    text << "\n  " << std::left << std::setw(static_cast<int>(name_width + 2)) << name
         << std::setw(row->site.empty() ? 0 : static_cast<int>(what_width + 4)) << row->what
         << row->site;
  }
  return std::move(text).str();
}

}  // namespace lockstep::watch
