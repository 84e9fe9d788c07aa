// The bodies of loops: interned expression graphs over single elements.
#pragma once

#include <deque>
#include <functional>
#include <unordered_map>

#include "graph/graph.h"

namespace flyback::loops {

using BufferId = int;

/// Loop variables beyond a tensor's axes. A kernel's body is written in these.
enum Coordinate : uint8_t {
  kBatch = 2 * kMaxRank - 8,
  kRow,
  kColumn,  ///< Also what a reduction or a scan runs over.
  kK,       ///< What a GEMM sums over, or the head width in an attention's `q @ k^T`.
  kKey,     ///< The keys of an attention, or what a GEMM's scales, table or groups run over.
};
/// The index `kFirstChecked + id` stands for the value of the `Checked` scalar with that id.
inline constexpr int kFirstChecked = 64;

inline bool is_checked_index(Expr expr) {
  return expr->kind == symbolic::Kind::Index && expr->value >= kFirstChecked;
}

enum class Kind : uint8_t {
  Constant,
  Formula,  ///< The value of `index`.
  Load,     ///< `buffer[index]`, or 0 unless `guard`.
  Apply,
  Checked,  ///< Its operand, clamped to below `extent()`. Where `guard`, see `Check`.
  // Only a kernel's template can compute the rest.
  Reduce,  ///< Of its operand over `extent()` columns.
  Scan,
  Rank,     ///< The `rank()`-th smallest of its operand over `extent()` columns.
  Order,    ///< Which of `extent()` columns comes here, once they are sorted by its operand.
  Search,   ///< The first `kK` below `extent()` at which its operand turns false, by bisection.
  Segment,  ///< Joins its first operand over `kK`, from its second operand to its third.
  Fourier,  ///< One part of this column of the DFT of its two operands, over `kK` below `extent()`.
  Score,    ///< See `graph::Score`.
  LogSumExp,  ///< Of the scores of the attention that is its operand.
  Gemm,       ///< Has `graph::GemmOperands`, and sums over `k()`.
  Attention,  ///< Has `graph::AttentionOperands`, with heads of width `k()`, over `keys()`.
};

/// What it means that a `Checked` index has to be clamped.
enum class Check : uint8_t { IsError, Clamps };

struct ScalarNode;
using Scalar = const ScalarNode*;

struct ScalarNode {
  Kind kind;
  DType dtype;
  std::variant<std::monostate, graph::Fill, BufferId, Op, Check, Combiner, graph::Contraction,
               graph::Attention>
      what = {};
  Expr index = 0, guard = 1;
  std::vector<Scalar> operands = {};
  Shape sizes = {};  ///< Formulas without indices, which the accessors below name.

  // The pool fills in the rest.
  std::vector<Scalar> inputs = {};  ///< The operands, and the `Checked` that the formulas mention.
  uint64_t indices = 0;             ///< The `index_bit` of each loop variable that it depends on.
  int id = 0;

  BufferId buffer() const { return std::get<BufferId>(what); }
  Op op() const { return std::get<Op>(what); }
  Combiner combiner() const { return std::get<Combiner>(what); }
  Number number() const { return std::get<graph::Fill>(what).number; }
  const graph::Contraction& gemm() const { return std::get<graph::Contraction>(what); }
  const graph::Attention& attention() const { return std::get<graph::Attention>(what); }
  graph::GemmOperands<Scalar> gemm_operands() const { return gemm().named(operands); }
  graph::AttentionOperands<Scalar> attention_operands() const {
    return attention().named(operands);
  }
  Expr extent() const { return sizes.at(0); }
  Expr rank() const { return sizes.at(1); }
  Expr width() const { return sizes.at(1); }  ///< The neighbours that share a `Segment`'s bounds.
  bool is_imaginary() const { return sizes.at(1) == 1; }  ///< Which part a `Fourier` gives.
  Expr k() const { return sizes.at(0); }
  Expr keys() const { return sizes.at(1); }
  /// Of a GEMM's rows, or 0. In the operands of its B, `kBatch` counts them.
  Expr groups() const { return sizes.at(1); }

  bool uses(int variable) const { return (indices & symbolic::index_bit(variable)) != 0; }
  bool is(Op operation) const { return kind == Kind::Apply && op() == operation; }
  bool may_fail() const {
    return kind == Kind::Checked ? std::get<Check>(what) == Check::IsError : is(Op::Assert);
  }
  bool is_heavy() const { return kind >= Kind::Gemm; }
};

/// `buffer[offset] = value`, where `guard`.
struct Store {
  BufferId buffer = -1;
  Expr offset = 0, guard = 1;
  Scalar value = nullptr;
};

/// Makes scalars, so that equal ones are one pointer.
class Pool {
 public:
  Pool() = default;
  Pool(Pool&&) = default;

  Scalar make(ScalarNode node);
  Scalar constant(Number number, DType dtype);
  Scalar formula(Expr formula, DType dtype);
  Scalar apply(Op op, DType dtype, std::vector<Scalar> operands);
  /// An index that stands for `value`, which must be below `extent`.
  Expr checked(Scalar value, Expr extent, Expr guard, Check check);

  Scalar behind(Expr checked) const { return &nodes_[checked->value - kFirstChecked]; }
  /// The `Checked` scalars that a formula mentions.
  std::vector<Scalar> checks_in(Expr formula) const;
  /// What a store needs computed: its value, and the checks in its address.
  std::vector<Scalar> roots_of(std::span<const Store> stores) const;

 private:
  std::deque<ScalarNode> nodes_;
  HashIndex<ScalarNode> by_hash_;
};

/// Rewrites scalars: new values for loop variables, a further guard, and other values for loads.
class Substitution {
 public:
  /// `values` maps the ids of loop variables.
  Substitution(Pool& pool, std::unordered_map<int64_t, Expr> values, Expr guard = 1)
      : pool_(pool), values_(std::move(values)), guard_(guard) {}
  Substitution(Pool& pool, int64_t variable, Expr value)
      : pool_(pool), values_{{variable, value}}, guard_(1) {}
  static Substitution of_axes(Pool& pool, const Indices& axes, Expr guard = 1);

  Expr operator()(Expr formula);
  Scalar operator()(Scalar scalar);
  Store operator()(const Store& store);

  void bind(Scalar from, Scalar to) { done_[from] = to; }

  /// Sees each load after the substitution, and returns what to use for it.
  std::function<Scalar(Scalar)> on_load;

 private:
  Pool& pool_;
  std::unordered_map<int64_t, Expr> values_;
  Expr guard_;
  std::unordered_map<Scalar, Scalar> done_;
};

/// The scalars under `roots`, each once and after its inputs. It leaves out, and does not look
/// under, those for which `stop` holds.
std::vector<Scalar> in_order(std::span<const Scalar> roots,
                             const std::function<bool(Scalar)>& stop = {});
std::vector<Scalar> all_of_kind(std::span<const Scalar> roots, Kind kind);

}  // namespace flyback::loops
