#include "import/schema.h"

#include <cmath>

#include "base/error.h"
#include "base/limits.h"
#include "base/util.h"
#include "import/microscaling.h"
#include "symbolic/syntax.h"

namespace flyback::import {
namespace {

constexpr int kStridedLayout = 7, kComplex64 = 10, kComplex128 = 11;

bool is_float_symbol(std::string_view name) {
  return name.starts_with("zuf") || name.starts_with("zf");
}

bool rounds_or_compares(std::string_view formula) {
  const std::string_view function = formula.substr(0, formula.find('('));
  return function.ends_with("ToInt") || function.ends_with("Than") || function.ends_with("quality");
}

}  // namespace

std::pair<std::string, const Json&> open_union(const Json& json) {
  if (!json.is_object() || json.size() != 1) fail("the graph has a malformed entry");
  return {json.begin().key(), json.begin().value()};
}

bool is_complex_dtype(int code) { return code == kComplex64 || code == kComplex128; }

DType read_dtype(int code) {
  if (is_held_as_bytes(code)) return DType::U8;
  if (is_complex_dtype(code)) return code == kComplex64 ? DType::F32 : DType::F64;
  if (const std::optional<DType> dtype = find_dtype(&DTypeTraits::export_code, code)) return *dtype;
  static const std::map<int, std::string_view> names = {
      {9, "complex32"}, {31, "float8_e4m3fnuz"}, {32, "float8_e5m2fnuz"}};
  const auto name = names.find(code);
  unsupported("the dtype {} is not supported",
              name == names.end() ? text("#{}", code) : name->second);
}

double read_real(const Json& json) {
  if (json == "NaN") return NAN;
  if (json == "Infinity") return INFINITY;
  return json == "-Infinity" ? -INFINITY : json.get<double>();
}

Sizes::Sizes(const Json& range_constraints) {
  for (const auto& [name, range] : range_constraints.items()) {
    const auto bound = [&range = range](const char* key, int64_t none) {
      const Json& given = range.at(key);  // Python's integers have no limit.
      return given.is_null() || std::abs(given.get<double>()) >= 0x1p63 ? none
                                                                        : given.get<int64_t>();
    };
    int64_t low = bound("min_val", -symbolic::kUnbounded);
    // PyTorch traces with sizes of at least 2, and then accepts 1 as well: see `Context::assume`.
    if (name.starts_with('s') && low == 2) low = 1;
    ranges_[name] = {low, bound("max_val", symbolic::kUnbounded)};
  }
}

Expr Sizes::name_rounded(const std::string& formula, int64_t hint) {
  const std::string name = text("rounded{}", rounded_.size());
  const bool is_bool = !formula.substr(0, formula.find('(')).ends_with("ToInt");
  ranges_[name] = is_bool ? std::pair<int64_t, int64_t>(0, 1)
                          : std::pair(-symbolic::kUnbounded, symbolic::kUnbounded);
  rounded_.emplace_back(formula, name);
  return parse(name, hint);
}

std::string Sizes::abbreviated(std::string formula) const {
  for (const auto& [part, name] : rounded_) {
    for (size_t at = 0; (at = formula.find(part, at)) != std::string::npos;)
      formula.replace(at, part.size(), name);
  }
  return formula;
}

bool Sizes::redefine_rounding(const Json& json, Expr own) {
  const auto [kind, value] = open_union(json);
  const std::string formula = kind == "as_expr" ? abbreviated(value.at("expr_str")) : "";
  if (!rounds_or_compares(formula) || rounded_.size() == limits::kFormulaParts) return false;
  equate(name_rounded(formula, kDefaultHint), own);
  return true;
}

Expr Sizes::parse(const std::string& formula, int64_t hint) {
  if (const auto known = formulas_.find(formula); known != formulas_.end()) return known->second;
  const std::string rest = abbreviated(formula);
  const auto size_named = [&](const std::string& name) {
    if (is_float_symbol(name)) unsupported("a size depends on a float from the data");
    const auto [low, high] =
        ranges_.try_emplace(name, -symbolic::kUnbounded, symbolic::kUnbounded).first->second;
    return symbols_.try_emplace(name, Expr::size(name, low, high, hint)).first->second;
  };
  try {
    return formulas_[formula] = symbolic::parse(rest, size_named);
  } catch (const Unsupported&) {
    if (!rounds_or_compares(rest) || rounded_.size() == limits::kFormulaParts) throw;
    return formulas_[formula] = name_rounded(rest, hint);
  }
}

void Sizes::equate(Expr symbol, Expr formula) {
  symbols_[symbol->name] = formula;
  formulas_.clear();
}

Expr Sizes::read(const Json& json) {
  const auto [kind, value] = open_union(json);
  if (kind == "as_int") return value.get<int64_t>();
  if (kind == "as_bool") return value.get<bool>() ? 1 : 0;
  const Json hint = value.value("hint", Json());
  return parse(value.at("expr_str"),
               hint.is_object() ? hint.value("as_int", kDefaultHint) : kDefaultHint);
}

Layout Sizes::read_layout(const Json& tensor_meta) {
  if (tensor_meta.value("layout", kStridedLayout) != kStridedLayout) {
    unsupported("sparse and other tensors without strides are not supported");
  }
  const auto list = [&](const char* key) {
    return mapped(tensor_meta.at(key), [&](const Json& size) { return read(size); });
  };
  Layout layout{{read_dtype(tensor_meta.at("dtype")), list("sizes"), list("strides")},
                read(tensor_meta.at("storage_offset"))};
  if (is_complex_dtype(tensor_meta.at("dtype"))) {
    for (Expr& stride : layout.spec.strides) stride = stride * 2;
    layout.spec.shape.emplace_back(2);
    layout.spec.strides.emplace_back(1);
    layout = {layout.spec, layout.offset * 2, true};
  }
  const auto is_negative = [](Expr size) { return size->high < 0; };
  const auto& [dtype, shape, strides] = layout.spec;
  if (shape.size() != strides.size() || std::ranges::any_of(shape, is_negative) ||
      std::ranges::any_of(strides, is_negative) || is_negative(layout.offset)) {
    fail("a tensor has the impossible shape [{}] with strides [{}]", join(shape), join(strides));
  }
  if (shape.size() > kMaxRank)
    unsupported("a tensor has more dimensions than the limit of {}", kMaxRank);
  double elements = 1, span = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const double size = std::max<double>(shape[axis]->low, 1);
    elements *= size;
    span += (size - 1) * strides[axis]->low;
  }
  if (std::max(elements, span) > limits::kTensorElements) {
    fail("a tensor of the shape [{}] has more elements than the limit of {}", join(shape),
         limits::kTensorElements);
  }
  return layout;
}

}  // namespace flyback::import
