#include "report/words.h"

#include <array>

#include "base/text.h"
#include "base/util.h"

namespace flyback::report {
namespace {

constexpr std::string_view kDigits = "0123456789";

std::string three_digits(double value) {
  return text("{:.{}f}", value, value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2);
}

/// The items of each key, in the order in which the keys first come.
template <class Key>
std::vector<std::vector<std::string>> grouped(const std::vector<std::string>& items, Key key_of) {
  std::vector<std::string> keys;
  std::vector<std::vector<std::string>> groups;
  for (const std::string& item : items) {
    const std::string key(key_of(item));
    const size_t at = std::ranges::find(keys, key) - keys.begin();
    if (at == keys.size()) keys.push_back(key), groups.emplace_back();
    push_unique(groups[at], item);
  }
  return groups;
}

/// `{0-3,7}`.
std::string as_ranges(std::vector<std::string> numbers) {
  std::ranges::sort(numbers, {}, [](const std::string& n) { return std::pair(n.size(), n); });
  const auto follows = [&](size_t i) {
    return numbers[i].size() < 10 && std::to_string(std::stoi(numbers[i - 1]) + 1) == numbers[i];
  };
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && follows(last + 1)) ++last;
    ranges.push_back(first == last
                         ? numbers[first]
                         : numbers[first] + (last == first + 1 ? "," : "-") + numbers[last]);
  }
  return numbers.size() == 1 ? numbers[0] : text("{{{}}}", join(ranges, ","));
}

/// Paths of one pattern. Values of the first number fold if the same things follow them.
std::vector<std::string> fold_numbers(const std::vector<std::string>& paths) {
  const size_t start = paths[0].find_first_of(kDigits);
  if (start == std::string::npos) return paths;
  const auto end_of = [&](const std::string& path) {
    return std::min(path.find_first_not_of(kDigits, start), path.size());
  };
  const auto number_of = [&](const std::string& path) {
    return path.substr(start, end_of(path) - start);
  };
  std::vector<std::vector<std::string>> tails, numbers;
  for (const std::vector<std::string>& group : grouped(paths, number_of)) {
    const auto tail = fold_numbers(
        mapped(group, [&](const std::string& path) { return path.substr(end_of(path)); }));
    const size_t at = std::ranges::find(tails, tail) - tails.begin();
    if (at == tails.size()) tails.push_back(tail), numbers.emplace_back();
    numbers[at].push_back(number_of(group[0]));
  }
  std::vector<std::string> folded;
  for (size_t i = 0; i < tails.size(); ++i) {
    for (const std::string& tail : tails[i])
      folded.push_back(paths[0].substr(0, start) + as_ranges(numbers[i]) + tail);
  }
  return folded;
}

size_t width_of(std::string_view cell) {
  return std::ranges::count_if(cell, [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

std::string quantity(double value, std::string_view unit) {
  static constexpr std::array prefixes = {"", "k", "M", "G", "T", "P"};
  size_t prefix = 0;
  for (; value >= 999.5 && prefix + 1 < prefixes.size(); ++prefix) value /= 1e3;
  if (prefix > 0) return text("{} {}{}", three_digits(value), prefixes[prefix], unit);
  return text("{:.0f}{}{}", value, unit.empty() ? "" : " ", unit);
}

std::string duration(double seconds) {
  if (seconds >= 0.9995) return three_digits(seconds) + " s";
  return seconds >= 0.9995e-3 ? three_digits(seconds * 1e3) + " ms"
                              : three_digits(seconds * 1e6) + " us";
}

std::string counted(size_t count, std::string_view one, std::string_view many) {
  if (count == 1) return text("1 {}", one);
  return many.empty() ? text("{} {}s", count, one) : text("{} {}", count, many);
}

std::string pattern_of(std::string_view path) {
  std::string pattern;
  bool in_number = false;
  for (const char letter : path) {
    const bool is_digit = contains(kDigits, letter);
    if (!is_digit || !in_number) pattern += is_digit ? '\0' : letter;
    in_number = is_digit;
  }
  return pattern;
}

std::vector<std::string> fold_paths(const std::vector<std::string>& paths) {
  std::vector<std::string> layers;
  for (const std::vector<std::string>& alike : grouped(paths, pattern_of)) {
    for (const std::string& path : fold_numbers(alike))
      layers.push_back(path.empty() ? "(model)" : path);
  }
  // Siblings fold too, unless they have no parent or their own names are folded.
  const auto parent_of = [](const std::string& path) {
    const size_t dot = path.rfind('.');
    const bool stands_alone = dot == std::string::npos || path.find('{', dot) != std::string::npos;
    return stands_alone ? path : path.substr(0, dot + 1);
  };
  return mapped(grouped(layers, parent_of), [&](const std::vector<std::string>& siblings) {
    if (siblings.size() == 1) return siblings[0];
    const std::string parent = parent_of(siblings[0]);
    const auto names =
        mapped(siblings, [&](const std::string& path) { return path.substr(parent.size()); });
    return text("{}{{{}}}", parent, join(names, ","));
  });
}

std::string within(const std::vector<std::string>& items, size_t width) {
  std::string line = join(items);
  if (line.size() <= width || items.size() == 1) return line;
  line = items[0];
  size_t shown = 1;
  for (; shown + 1 < items.size() && line.size() + items[shown].size() + 6 <= width; ++shown)
    line += ", " + items[shown];
  return text("{} +{}", line, items.size() - shown);
}

std::string table(const std::vector<std::vector<std::string>>& rows, std::string_view alignment) {
  std::vector<size_t> widths(alignment.size());
  for (const std::vector<std::string>& row : rows) {
    for (size_t i = 0; i < row.size() - (row.size() < widths.size() ? 1 : 0); ++i)
      widths[i] = std::max(widths[i], width_of(row[i]));
  }
  std::string printed;
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string gap(widths[i] - std::min(widths[i], width_of(row[i])), ' ');
      line += (alignment[i] == 'r' ? gap + row[i] : row[i] + gap) + "  ";
    }
    printed += printable(line.substr(0, line.find_last_not_of(' ') + 1)) + "\n";
  }
  return printed;
}

std::string printable(std::string_view line) {
  std::string shown;
  for (size_t i = 0; i < line.size(); ++i) {
    const auto byte = static_cast<unsigned char>(line[i]);
    const bool is_wide_control =
        byte == 0xc2 && i + 1 < line.size() && (line[i + 1] & 0xe0) == 0x80;
    shown += byte < 0x20 || byte == 0x7f || is_wide_control ? '?' : line[i];
    if (is_wide_control) ++i;
  }
  return shown;
}

}  // namespace flyback::report
