// The meaning of each kind of scalar, at one position of a kernel.
#pragma once

#include <map>

#include "interpreter/memory.h"
#include "interpreter/nodes.h"

namespace flyback::interpreter {

class Scalars {
 public:
  Scalars(const loops::Module& module, Memory& memory, const Frame& frame)
      : module_(module), memory_(memory), frame_(frame) {}

  Number of(loops::Scalar scalar);
  int64_t of(Expr formula);
  int64_t& at(loops::Coordinate coordinate) { return position_[coordinate - loops::kBatch]; }
  /// Memory has changed.
  void forget() { last_.clear(); }

 private:
  /// The value of each `loops::Coordinate`.
  using Position = std::array<int64_t, loops::kKey - loops::kBatch + 1>;
  struct Softmax {
    int64_t first_key = 0;
    Array weights;
    double log_sum_exp = 0;
  };

  Number compute(loops::Scalar scalar);
  /// With 0 for the coordinates that it does not use.
  Position position_for(loops::Scalar scalar) const;
  /// Its values while `along` runs from `begin` to `end`.
  Array line(loops::Scalar scalar, loops::Coordinate along, int64_t begin, int64_t end);
  /// The same for the operand of a heavy scalar, which many threads read.
  const Array& operand_line(loops::Scalar scalar, loops::Coordinate along, int64_t begin,
                            int64_t end);
  Number gemm(loops::Scalar scalar);
  const Array& dequantized_column(loops::Scalar gemm);
  const Softmax& softmax(loops::Scalar attention);

  const loops::Module& module_;
  Memory& memory_;
  const Frame& frame_;
  Position position_ = {};
  double score_ = 0;
  std::unordered_map<loops::Scalar, std::pair<Position, Number>> last_;
  std::map<std::tuple<loops::Scalar, Position, int64_t, int64_t>, Array> lines_;
  std::map<std::tuple<loops::Scalar, int64_t, int64_t>, Array> by_line_;
  std::optional<std::pair<Position, Softmax>> softmax_;
};

}  // namespace flyback::interpreter
