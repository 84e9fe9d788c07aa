// A model as a list of nodes over pure tensor values, in a few primitives.
//
// Values have no strides and are never changed. What the model writes into its inputs is listed at
// the end, in `Graph::writes`. Nodes with an effect keep their order and are never removed.
#pragma once

#include <deque>
#include <memory>
#include <unordered_map>

#include "base/hash_index.h"
#include "graph/heavy.h"
#include "graph/op.h"
#include "symbolic/signature.h"

namespace flyback {

/// Where in the user's model something came from.
struct Origin {
  std::string op, module, line;
  std::string statement = {};  ///< The text of that line.

  bool operator==(const Origin&) const = default;
  std::string str() const;
  /// "sort" of "aten.sort.stable".
  std::string_view bare_op() const;
};
using OriginRef = std::shared_ptr<const Origin>;

}  // namespace flyback

namespace flyback::graph {

struct Type {
  DType dtype;
  Shape shape;

  bool operator==(const Type&) const = default;
  std::string str() const;
};

/// Which element of another tensor belongs to each position. The expressions use the position's
/// axes, and `lookup(j, extent)` for the element of the j-th index operand there, which is checked.
struct IndexMap {
  Indices indices;
  Expr guard = 1;  ///< Where it is 0, there is no such element.

  bool operator==(const IndexMap&) const = default;
};
inline constexpr int kFirstLookup = kMaxRank;
inline Expr lookup(int operand, Expr extent) { return Expr::index(kFirstLookup + operand, extent); }

// The primitives, beside the two of `heavy.h`. Each comment starts with the operands.

/// None. `Signature::parameters[parameter]`.
struct Input {
  int parameter;
  bool operator==(const Input&) const = default;
};
/// None. Unspecified elements, for a `Scatter` to replace.
struct Empty {
  bool operator==(const Empty&) const = default;
};
/// None.
struct Fill {
  Number number;
  bool operator==(const Fill& other) const;
};
/// None. An integer formula of the position and the sizes.
struct Iota {
  Expr formula;
  bool operator==(const Iota&) const = default;
};
/// Tensors of the result's shape. Operands narrower than float32 are widened, and the result is
/// rounded to its own dtype.
struct Map {
  Op op;
  bool operator==(const Map&) const = default;
};
/// The source, then int64 index operands of the result's shape. Every view, and every gather.
/// Positions that the guard excludes are 0.
struct Reindex {
  IndexMap map;
  std::vector<Expr> extents = {};  ///< What each index operand must stay below.
  bool clamps = false;  ///< They count elements of a tensor, and one too large stands for the last.
  bool operator==(const Reindex&) const = default;
};
/// The base, the updates, then int64 index operands of the updates' shape. Updates that meet are
/// applied in order. Its guard may use the index operands.
struct Scatter {
  IndexMap map;
  std::vector<Expr> extents = {};
  std::optional<Combiner> combiner = {};  ///< None overwrites.
  bool distinct = false;  ///< The index operands send no two unequal updates to one place.
  bool operator==(const Scatter&) const = default;
};
/// One tensor, whose last axis goes. It has a result for each member of the combiner's tuple.
struct Reduce {
  Combiner combiner;
  bool operator==(const Reduce&) const = default;
};
/// One tensor. An inclusive scan along its last axis.
struct Scan {
  Combiner combiner;
  bool operator==(const Scan&) const = default;
};
/// Rows [rows, n]. The first of each row in a stable order in which NaN is the largest, and their
/// positions.
struct Sort {
  bool descending;
  bool operator==(const Sort&) const = default;
};
/// Signed integers [rows, n]. The `rank`-th smallest of each row, counted from 0.
struct Rank {
  Expr rank;
  bool operator==(const Rank&) const = default;
};
/// Int32 or int64 keys [rows, n]. The int32 positions that put each row in stable order.
struct Order {
  bool operator==(const Order&) const = default;
};
/// Sorted rows [rows, n], and values [rows, m] of their dtype. For each value, the int64 place at
/// which a binary search of its row ends: before its equals, or after them.
struct Search {
  bool right;
  bool operator==(const Search&) const = default;
};
/// Items [n, width], then int64 `begin` and `end` [segments], from 0 to n. Joins the items of each
/// segment, which may be empty, to give [segments, width].
struct SegmentReduce {
  Combiner combiner;
  bool operator==(const SegmentReduce&) const = default;
};
/// The real parts of some numbers, then their imaginary parts if they have any. Both parts of the
/// first frequencies of their discrete Fourier transform, along a last axis of static size.
struct Fourier {
  bool operator==(const Fourier&) const = default;
};
/// None. Stands for `scale * q @ k^T` in an attention's `score_mod`. Only maps and views may lie
/// between the two.
struct Score {
  bool operator==(const Score&) const = default;
};
/// One tensor. The same values, held in memory with `axis` contiguous.
struct Stage {
  int axis;
  int row_alignment = 0;  ///< In bytes. Each row along the axis is padded to a multiple of it.
  /// It needs a stride for each axis, as TMA does. Otherwise any view with aligned vectors serves.
  bool is_strided = false;
  Shape strides(const Type& type) const;
  bool operator==(const Stage&) const = default;
};
/// The first values of what is `carried`, then tensors with a row for each turn. Gives a token, and
/// the carried values and the rows of one turn. The loop's body is whatever depends on these, and
/// lies before its `LoopEnd`.
struct LoopBegin {
  Expr counter;  ///< A size that counts the turns. Only later stages use it.
  Expr turns;
  int carried;
  bool operator==(const LoopBegin&) const = default;
};
/// The loop's token; a bool that ends it early if false; what is carried into the next turn; then
/// rows. Gives a token, the last carried values, and the rows of all turns stacked.
struct LoopEnd {
  bool operator==(const LoopEnd&) const = default;
};
/// One element, which the host reads as the value of `size`. No results.
struct Read {
  Expr size;
  bool operator==(const Read&) const = default;
};
/// None. Raises `message` on the host unless `condition` holds. No results.
struct Require {
  Expr condition;
  std::string message;
  bool operator==(const Require&) const = default;
};

using Primitive = std::variant<Input, Empty, Fill, Iota, Map, Reindex, Scatter, Reduce, Scan, Sort,
                               Rank, Order, Search, SegmentReduce, Fourier, Contraction, Attention,
                               Score, Stage, LoopBegin, LoopEnd, Read, Require>;

class Graph;
struct Node;

struct Value {
  const Node* node = nullptr;
  int result = 0;

  bool operator==(const Value&) const = default;
  explicit operator bool() const { return node != nullptr; }

  const Type& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  /// Negative axes count from the end.
  Expr size(int axis) const { return shape().at(axis < 0 ? axis + rank() : axis); }
  Expr count() const { return element_count(shape()); }
  Graph& graph() const;
  Value operand(size_t index) const;
  /// The primitive that made it, if that is a `P`.
  template <class P>
  const P* as() const;
  bool is(Op op) const;
  bool is_constant() const;
  std::string str() const;
};

struct Node {
  Primitive primitive;
  std::vector<Value> operands;
  std::vector<Type> results;
  Expr condition = 1;  ///< A formula of sizes. Where it is 0 the node does not run.
  OriginRef origin = {};
  Graph* graph = nullptr;
  int id = 0;
  bool is_constant = false;  ///< It depends on nothing but frozen weights.
  bool uses_score = false;   ///< It is part of a `score_mod`, and has no value outside it.

  /// Its primitive, if that is a `P`.
  template <class P>
  const P* as() const {
    return std::get_if<P>(&primitive);
  }
  bool is_heavy() const { return as<Contraction>() != nullptr || as<Attention>() != nullptr; }
  bool has_effect() const;
  /// Its primitive, applied to `in`, which spells the operands.
  std::string str(const std::string& in) const;
};

/// A value that the caller sees in memory: `Signature::outputs[index]`, or a written parameter.
struct Destination {
  int index;
  Value value;
};

class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  /// Appends a checked node, or finds its equal. Returns its first result.
  Value add(Primitive primitive, std::vector<Value> operands, std::vector<Type> results);
  /// Has the host check a formula of sizes, unless it is known to hold.
  void require(Expr condition, std::string message);
  const std::deque<Node>& nodes() const { return nodes_; }
  std::string str() const;

  Signature signature;
  std::vector<Destination> outputs, writes;
  /// Each node that `add` found again, with the origin that asked for it then.
  std::vector<std::pair<const Node*, OriginRef>> repeats;

  // What `add` gives to new nodes.
  OriginRef origin;
  Expr condition = 1;
  /// Whether `cast` spells out that what is too large for e4m3 becomes NaN, as in older PyTorch.
  bool e4m3_overflows = false;

 private:
  std::deque<Node> nodes_;
  HashIndex<Node> by_hash_;
};

using GraphPtr = std::unique_ptr<Graph>;

/// Throws if the node's operands and results do not fit its primitive.
void verify(const Node& node);

inline const Type& Value::type() const { return node->results[result]; }
inline Graph& Value::graph() const { return *node->graph; }
inline Value Value::operand(size_t index) const { return node->operands.at(index); }
template <class P>
const P* Value::as() const {
  return node->as<P>();
}
inline bool Value::is_constant() const { return node->is_constant; }
inline bool Value::is(Op op) const { return as<Map>() != nullptr && as<Map>()->op == op; }

}  // namespace flyback::graph
