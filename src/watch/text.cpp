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
    // In UTF-8, the second block of control characters follows this byte.
    const bool second = text[at] == '\xc2' && at + 1 < text.size() && (text[at + 1] & 0xe0) == 0x80;
    const int code = static_cast<unsigned char>(text[second ? ++at : at]);
    shown += second || code < 0x20 || code == 0x7f
                 ? concat("\\x", std::hex, std::setw(2), std::setfill('0'), code)
                 : std::string(1, text[at]);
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
