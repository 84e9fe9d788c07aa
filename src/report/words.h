// Numbers, names and tables as people read them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace flyback::report {

/// Three digits and a decimal prefix, as in `12.6 MB`.
std::string quantity(double value, std::string_view unit);
std::string duration(double seconds);
/// `1 kernel`, `2 kernels`.
std::string counted(size_t count, std::string_view one, std::string_view many = {});

/// `blocks.0.q`, `blocks.0.k`, `blocks.1.q` and `blocks.1.k` give `blocks.{0,1}.{q,k}`.
std::vector<std::string> fold_paths(const std::vector<std::string>& paths);
/// Equal for paths that differ only in their numbers.
std::string pattern_of(std::string_view path);
/// As many items as fit in `width`, and then how many more there are.
std::string within(const std::vector<std::string>& items, size_t width);

/// Rows whose cells line up. `alignment` has `l` or `r` for each column. The last cell of a row
/// that is short runs on over the other columns.
std::string table(const std::vector<std::vector<std::string>>& rows, std::string_view alignment);
/// Names come from models, so they must not steer a terminal or start a line.
std::string printable(std::string_view line);

}  // namespace flyback::report
