// The buffer of an `Order`. Its result comes first, and then the room in which long rows are
// sorted.
#pragma once

#include "loops/scalar.h"

namespace flyback::loops {

/// All offsets count int32s.
struct OrderSpace {
  static constexpr int kCounters = 4;

  OrderSpace(Expr rows, Scalar order)
      : tile(order->operands[0]->dtype == DType::I32 && order->extent()->high > (1 << 16) ? 4096
                                                                                          : 2048),
        has_long_rows(less(tile, order->extent())),
        counters(ceil_div(rows * order->extent(), 4) * 4),
        items(counters + kCounters),
        end(items + has_long_rows * rows * order->extent() * bytes_of(order->operands[0]->dtype)) {}

  int tile;  ///< Rows up to this long are sorted in a block's or a thread's own memory.
  Expr has_long_rows;
  Expr counters;  ///< They start as zeros, if rows may be long.
  Expr items;     ///< Two arrays, each of a key and a position of the key's type for each element.
  Expr end;
};

}  // namespace flyback::loops
