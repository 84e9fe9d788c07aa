// Writes a kernel's scalars as C++ statements, for any device.
#pragma once

#include "base/target.h"
#include "base/text.h"
#include "loops/module.h"

namespace flyback::codegen {

using loops::BufferId;
using loops::Scalar;
using loops::Store;

/// What a kernel takes: a buffer, a size, or the place for its faults.
using Argument = std::variant<BufferId, Expr, std::monostate>;

/// The variable that moves within a run of neighbouring elements.
inline constexpr int kLane = Runs::kLane;

/// Leaves room for a tile that hangs over the end.
inline constexpr int64_t kLargestNarrowIndex = (int64_t{1} << 31) - (1 << 20);

class Printer {
 public:
  Printer(loops::Module& module, DeviceKind device);

  loops::Module& module() const { return *module_; }
  loops::Pool& pool() const { return module_->pool; }

  template <class... Arguments>
  void line(std::string_view pattern, const Arguments&... arguments) {
    code_ += std::string(2 * (scopes_.size() - 1), ' ') + text(pattern, arguments...) + "\n";
  }
  /// Starts a block. What is computed or bound in it is forgotten at its end.
  template <class... Arguments>
  void open(std::string_view pattern, const Arguments&... arguments) {
    line("{}{}{{", text(pattern, arguments...), pattern.empty() ? "" : " ");
    scopes_.emplace_back();
  }
  void close(std::string_view suffix = "");
  /// A name that nothing else in the kernel has.
  std::string fresh(std::string_view stem) {
    return text("{}{}", stem, counts_[std::string(stem)]++);
  }

  std::string index(Expr formula);
  /// The formula as a C++ condition.
  std::string condition(Expr formula);
  std::string buffer(BufferId buffer);
  /// Writes the statements that are still missing for it, and returns its name.
  std::string value(Scalar scalar);
  /// The same, but it may lack a last rounding to half precision or e4m3, which packing then makes.
  std::string unrounded(Scalar scalar);
  void store(const Store& store);
  /// Writes everything under `roots` that uses none of `variables`, so that a loop over those need
  /// not.
  void hoist(std::span<const Scalar> roots, std::initializer_list<int> variables);
  /// Names each division by a size in `formula` that does not use `variable`. A C++ compiler
  /// cannot move one out of a loop if it is under a condition, since it might trap.
  void hoist_divisions(Expr formula, int variable);

  void bind(Scalar scalar, std::string expression) {
    scopes_.back().values[scalar] = std::move(expression);
  }
  bool is_bound(Scalar scalar) const;
  void name_variable(int variable, std::string name) {
    scopes_.back().variables[variable] = std::move(name);
  }
  /// What under `roots` has no name yet, each after its inputs.
  std::vector<Scalar> missing(std::span<const Scalar> roots) const;

  const std::vector<Argument>& arguments() const { return arguments_; }
  /// The members of the struct that holds the arguments.
  std::string argument_members() const;
  /// Formulas of sizes that bound the indices so far, where their ranges alone do not keep them
  /// within `kLargestNarrowIndex`.
  const std::vector<Expr>& magnitudes() const { return magnitudes_; }
  const std::string& code() const { return code_; }

 private:
  struct Scope {
    std::unordered_map<Scalar, std::string> values;
    std::unordered_map<int64_t, std::string> variables;
    std::unordered_map<Expr, std::string> divisions;
  };

  std::string argument(const Argument& argument);
  const std::string* hoisted(Expr division) const;
  std::string atom(Expr atom);
  void note_magnitude(Expr formula);
  std::string expression(Scalar scalar);
  std::string application(Scalar scalar, bool rounds = true);

  loops::Module* module_;
  DeviceKind device_;
  std::vector<Scope> scopes_;
  std::vector<Argument> arguments_;
  std::unordered_map<std::string, int> counts_;
  std::string code_;
  std::vector<Expr> magnitudes_, reciprocals_;
};

/// The C++ type of an element in memory, and of one in a register.
inline std::string_view stored_type(DType dtype) { return traits(dtype).brief; }
inline std::string_view register_type(DType dtype) { return stored_type(widened(dtype)); }
std::string literal(const Number& number, DType dtype);
/// Whether a store has a place in memory, rather than only checks to make.
bool reaches_memory(const loops::Module& module, const Store& store);
bool is_by_value(const loops::Module& module, BufferId buffer);

}  // namespace flyback::codegen
