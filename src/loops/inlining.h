// Whether the readers of a value compute it themselves, or load it from memory.
#pragma once

#include "loops/demand.h"
#include "loops/module.h"

namespace flyback::loops {

/// Each reader of a value may repeat this much arithmetic.
inline constexpr int kMostRepeatedCost = 6;

/// A value as a formula of its axes.
struct Lowered {
  Scalar body = nullptr;
  BufferId buffer = -1;  ///< If it is exactly a buffer's content, laid out by `strides`.
  Shape strides = {};
  // Of what is inlined in the body:
  int loads = 0, cost = 0;
  bool holds_accumulator = false;  ///< A GEMM's or a stencil's result, not yet narrowed.
  std::vector<OriginRef> origins = {};
};

/// Storing is never final: fusion puts a value back in registers wherever it can.
bool is_worth_storing(const Module& module, const Lowered& value, const graph::Type& type,
                      const Demand& demand, bool on_gpu);

}  // namespace flyback::loops
