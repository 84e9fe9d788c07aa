// The leaves of PyTorch's export schema: sizes, dtypes and tensor layouts.
#pragma once

#include <map>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "import/tensor.h"

namespace flyback::import {

/// The schema's unions are objects with one key, which says what the value is.
std::pair<std::string, const Json&> open_union(const Json& json);
/// A complex dtype gives that of its parts.
DType read_dtype(int code);
bool is_complex_dtype(int code);
double read_real(const Json& json);

/// Makes one `Expr` for each symbol, with its declared range.
class Sizes {
 public:
  explicit Sizes(const Json& range_constraints = Json::object());

  /// From a `SymInt` or a `SymBool`.
  Expr read(const Json& json);
  Layout read_layout(const Json& tensor_meta);
  /// `hint` is for the symbols that have none yet.
  Expr parse(const std::string& formula, int64_t hint = kDefaultHint);
  /// Later formulas have `formula` in place of the symbol.
  void equate(Expr symbol, Expr formula);
  /// If the `SymInt` rounds a float, later formulas have `own` in its place. SymPy regroups floats,
  /// so its `int(n * 0.1 * 3)` is not always Python's. Returns whether that is now so.
  bool redefine_rounding(const Json& json, Expr own);

 private:
  static constexpr int64_t kDefaultHint = 64;

  /// Gives a name to an integer or a bool that comes from floats. If those come from the data, the
  /// program computes it and reads it as a size.
  Expr name_rounded(const std::string& formula, int64_t hint);
  /// With those names in place of what they stand for.
  std::string abbreviated(std::string formula) const;

  std::vector<std::pair<std::string, std::string>> rounded_;  ///< Such formulas, and their names.
  std::map<std::string, std::pair<int64_t, int64_t>> ranges_;
  std::map<std::string, Expr> symbols_, formulas_;
};

}  // namespace flyback::import
