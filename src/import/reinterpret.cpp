#include "import/reinterpret.h"

#include <map>

#include "graph/arithmetic.h"
#include "graph/indexing.h"

namespace flyback::import {

using namespace graph;

namespace {

/// Whether it only moves elements: a view, a gather, or a plain write.
bool moves_elements(Value x) {
  return x.as<Reindex>() != nullptr || (x.as<Scatter>() != nullptr && !x.as<Scatter>()->combiner);
}

bool is_moved_bitcast(Value x) {
  while (moves_elements(x)) x = x.operand(0);
  return x.is(Op::Bitcast);
}

/// Cancels an earlier bitcast, also across views and writes. So a write through a view of another
/// dtype stays in place, and the bytes that it leaves alone never pass through a float, whose NaNs
/// would lose their payloads.
class Bitcast {
 public:
  explicit Bitcast(DType dtype) : dtype_(dtype) {}

  Value operator()(Value x) {
    if (x.dtype() == dtype_) return x;
    if (x.is(Op::Bitcast)) return (*this)(x.operand(0));
    if (!is_moved_bitcast(x)) return map(Op::Bitcast, {x}, dtype_);
    Value& done = done_[x.node];
    if (done) return done;
    std::vector<Value> operands = x.node->operands;
    operands[0] = (*this)(operands[0]);
    if (x.as<Scatter>() != nullptr) operands[1] = (*this)(operands[1]);
    return done = x.graph().add(x.node->primitive, operands, {{dtype_, x.shape()}});
  }

 private:
  DType dtype_;
  std::map<const Node*, Value> done_;
};

}  // namespace

Value reinterpreted(Value x, DType dtype, const Shape& shape) {
  const int from = bytes_of(x.dtype()), to = bytes_of(dtype);
  if (from == to) return Bitcast(dtype)(x);
  Value bits = Bitcast(signed_like(x.dtype()))(x);
  const Expr piece = axes_of(shape).empty() ? 0 : axes_of(shape).back();
  const auto source = [&](Expr index) {
    return reindex(bits, {shape, {with_size(axes_of(shape), -1, index)}});
  };
  if (from > to) {
    bits = source(piece / (from / to)) >>
           iota(x.graph(), piece % (from / to) * 8 * to, bits.dtype(), shape);
  } else {
    Value whole = fill(x.graph(), 0, DType::I64);
    for (int i = 0; i < to / from; ++i) {
      const Value part =
          cast(source(piece * (to / from) + i), DType::I64) & ((int64_t{1} << 8 * from) - 1);
      whole = whole | (part << 8 * from * i);
    }
    bits = whole;
  }
  return Bitcast(dtype)(cast(bits, signed_like(dtype)));
}

}  // namespace flyback::import
