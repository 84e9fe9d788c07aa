// One call of an operator: its arguments by their names in PyTorch's schema, and its results.
#pragma once

#include <map>

#include "graph/arithmetic.h"
#include "import/tensor.h"
#include "symbolic/numbers.h"

namespace flyback::import {

using graph::Value;

/// A Python float that is only known at run time, as a 0-d value.
struct RuntimeFloat {
  Value value;
  std::optional<symbolic::PyNumber> formula = {};  ///< If it depends on sizes alone.
};

struct Argument;
using Arguments = std::vector<Argument>;

/// Integers and enumerations are `Expr`s. `std::monostate` is None.
struct Argument : std::variant<std::monostate, Tensor, Expr, double, bool, RuntimeFloat,
                               std::string, DType, Arguments> {
  using variant::variant;

  template <class T>
  const T* as() const {
    return std::get_if<T>(this);
  }
  bool is_none() const { return index() == 0; }
};

/// What the graph's own record says about a result: a tensor's layout, or a number's formula.
using Expected = std::variant<std::monostate, Layout, Expr>;

/// What operators need beyond their own arguments.
class Context {
 public:
  explicit Context(graph::Graph& graph) : graph_(&graph) {}

  graph::Graph& graph() const { return *graph_; }
  /// A key that no other draw of this call of the model has.
  Value random_key();
  /// Makes the host read `value`, and returns it as a size. If `formula` is one size that has no
  /// value yet, this defines it; otherwise the two are checked to be equal.
  Expr read_size(Value value, Expr formula);
  Expr new_size(int64_t low, int64_t high);
  /// The sizes of `formula` that neither an argument nor a read has given a value.
  std::vector<Expr> undefined_sizes(Expr formula) const;
  void define_sizes(Expr formula);
  /// The model fails with a message if the bool tensor has a false element.
  void require(Value condition) const;
  /// The same for a formula of sizes, which the host checks.
  void require(Expr condition, std::string message) const;
  /// An attention's values, with as many rows as its keys. PyTorch leaves two dynamic lengths
  /// apart.
  Value values_for(Value keys, Value values) const;
  /// Checks what the trace took for granted. PyTorch traces as if no dynamic size were 0 or 1, and
  /// records no guard for what follows from that, such as that `x[:2]` has two elements.
  void assume(Expr condition, std::string_view what) const;
  /// Assumes that the view stays inside a tensor of the shape `source`.
  void assume_inside(const Shape& source, const graph::View& view) const;

  /// As under `torch.compile`, whose guards hold each call to all that the trace assumed.
  bool caller_checks_guards = false;
  bool tf32_products = false, tf32_convolutions = false;
  bool in_autocast = false;  ///< The record then has the dtypes of results, but not its casts.
  bool on_cpu = true;        ///< Where the model's tensors were, which changes a few meanings.

 private:
  graph::Graph* graph_;
  std::vector<Expr> defined_;
  int seed_parameter_ = -1;
  uint64_t draws_ = 0;
  int new_sizes_ = 0;
};

class Call {
 public:
  using Name = std::string_view;

  Call(Context& context, std::string overload,
       std::vector<std::pair<std::string, Argument>> arguments, std::vector<Expected> expected)
      : context(context),
        overload(std::move(overload)),
        arguments_(std::move(arguments)),
        expected_(std::move(expected)) {}

  Context& context;
  std::string overload;
  graph::Graph& graph() const { return context.graph(); }

  // Arguments. One that is left out or None takes the default given here.
  const Argument& operator[](Name name) const;
  const Argument& at(size_t position) const;
  const std::vector<std::pair<std::string, Argument>>& arguments() const { return arguments_; }
  size_t argument_count() const { return arguments_.size(); }
  bool has(Name name) const { return !(*this)[name].is_none(); }
  /// The first argument, whatever its name.
  const Tensor& self_tensor() const;
  Value self() const { return self_tensor().read(); }
  Value tensor(Name name) const;
  Value tensor_at(size_t position) const;
  /// None gives an empty `Value`.
  Value optional_tensor(Name name) const { return has(name) ? tensor(name) : Value(); }
  std::vector<Value> tensors(Name name) const;
  Expr size(Name name, std::optional<Expr> otherwise = {}) const;
  /// A list, or one integer. A list of one is repeated up to `count`.
  Shape sizes(Name name, Shape otherwise = {}, size_t count = 0) const;
  int64_t integer(Name name, std::optional<int64_t> otherwise = {}) const;
  double real(Name name, std::optional<double> otherwise = {}) const;
  bool flag(Name name, bool otherwise = false) const;
  std::string word(Name name, std::string otherwise = {}) const;
  /// An axis of a tensor of this rank, counted from the front.
  int axis(Name name, int rank, std::optional<int64_t> otherwise = {}) const;
  /// Several axes. None, or an empty list, means all.
  std::vector<int> axes(Name name, int rank) const;

  /// A tensor or a number, as a value of `dtype`. A number beside half precision stays float32.
  Value operand(const Argument& argument, DType dtype) const;
  Value operand(const char* name, DType dtype) const { return operand((*this)[name], dtype); }
  Value operand(Name name, DType dtype, std::optional<double> otherwise = {}) const;
  /// PyTorch's type promotion, in which 0-d tensors and numbers count less.
  DType common_dtype(const std::vector<const Argument*>& operands) const;
  Value constant(Number number, DType dtype, Shape shape = {}) const;
  Value formula(Expr formula, DType dtype = DType::I64, Shape shape = {}) const;

  // Results. `dtype` and `shape` describe the one that is to be given next.
  const std::vector<Expected>& expected() const { return expected_; }
  bool wants_more() const { return results_.size() < expected_.size(); }
  const Layout& layout() const;
  DType dtype() const { return layout().spec.dtype; }
  const Shape& shape() const { return layout().spec.shape; }
  /// A new tensor. It is cast, and broadcast or rid of unit axes, to be what is expected.
  void give(Value value);
  void give_view(const Tensor& of, const graph::View& view);
  /// A view if eager PyTorch's layout shows that it made one, else a copy.
  void give_view_or_copy(const Tensor& of, const graph::View& view);
  void give_argument(Argument result) { results_.push_back(std::move(result)); }
  Arguments& results() { return results_; }

 private:
  template <class T>
  const T& get(const Argument& argument, Name name, std::string_view kind) const;

  std::vector<std::pair<std::string, Argument>> arguments_;
  std::vector<Expected> expected_;
  Arguments results_;
};

/// An axis in [-rank, rank), counted from the front. A 0-d tensor takes 0 and -1.
int wrap_axis(int64_t axis, int rank);
/// Returns the shape if it has at least `least` axes. A file can record any shape for any operator.
const Shape& require_axes(const Shape& shape, size_t least);
int64_t static_value(Expr size);

}  // namespace flyback::import
