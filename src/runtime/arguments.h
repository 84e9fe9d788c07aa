// Checks a call's arguments against a signature, and learns the sizes from them.
#pragma once

#include <span>
#include <unordered_map>
#include <variant>

#include "base/error.h"
#include "runtime/tensor.h"
#include "symbolic/signature.h"

namespace flyback::runtime {

using Argument = std::variant<Tensor, int64_t>;

/// An input that the model writes shares memory with another. Nothing has been written.
struct Overlap : Error {
  using Error::Error;
};

/// The value of each size during one call.
class Sizes {
 public:
  void clear() { defined_ = 0; }
  size_t count() const { return defined_; }
  /// Lets all sizes but the first `count` be defined again.
  void keep_first(size_t count) { defined_ = count; }
  /// Throws if the value is outside the size's range. `what` says where it came from.
  void define(Expr size, int64_t value, const std::function<std::string()>& what);
  int64_t operator()(Expr formula) const {
    return formula.is_constant() ? formula->value : evaluate(formula);
  }
  std::vector<int64_t> operator()(const Shape& formulas) const;
  /// Without data.
  Tensor operator()(const TensorSpec& spec) const;
  bool operator==(const Sizes& other) const { return values_ == other.values_; }

 private:
  int64_t evaluate(Expr formula) const;

  /// Those past `defined_` are the last call's. While calls agree, what was worked out stays known.
  std::vector<std::pair<Expr, int64_t>> values_;
  size_t defined_ = 0;
  mutable std::unordered_map<Expr, int64_t> known_;
};

class ArgumentChecker {
 public:
  explicit ArgumentChecker(const Signature& signature);

  /// The parameter that each argument is for.
  const std::vector<int>& parameters() const { return parameters_; }
  /// Checks all but the strides, which a caller can mend.
  void bind(std::span<const Argument> arguments, DeviceKind device, int ordinal,
            Sizes& sizes) const;
  static bool has_strides(const Tensor& tensor, const TensorSpec& spec, const Sizes& sizes);

 private:
  /// A number that an argument brings: a size, a stride, or the integer itself.
  struct Source {
    size_t argument;
    int axis;
    bool is_stride;
  };
  /// `size` follows from `source == size * factor + rest`.
  struct Definition {
    Source source;
    Expr size, factor, rest;
  };

  const Parameter& parameter(size_t argument) const {
    return signature_.parameters[parameters_[argument]];
  }
  Expr formula(const Source& source) const;
  std::string describe(const Source& source) const;
  std::string explain(Expr formula) const;
  void check_kind(size_t position, const Argument& argument, DeviceKind device, int ordinal) const;
  void check_overlap(std::span<const Argument> arguments) const;

  const Signature& signature_;
  std::vector<int> parameters_;
  std::vector<Source> sources_;
  std::vector<Definition> definitions_;
};

}  // namespace flyback::runtime
