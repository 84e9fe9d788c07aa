#include "interpreter/scalars.h"

#include <cmath>
#include <utility>

#include "base/util.h"
#include "graph/products.h"
#include "interpreter/elements.h"

namespace flyback::interpreter {

using namespace loops;

Scalars::Position Scalars::position_for(Scalar scalar) const {
  Position own = position_;
  for (size_t i = 0; i < own.size(); ++i) {
    if (!scalar->uses(static_cast<int>(kBatch + i))) own[i] = 0;
  }
  return own;
}

int64_t Scalars::of(Expr formula) {
  return frame_.value_of(formula, [&](int64_t id) {
    if (id < kFirstChecked) return position_.at(id - kBatch);
    return std::get<int64_t>(of(module_.pool.behind(Expr::index(id, 2))));
  });
}

Number Scalars::of(Scalar scalar) {
  // A score changes with the query, which its own indices do not say.
  const Position position = scalar->uses(Runs::kLane) ? position_ : position_for(scalar);
  const auto known = last_.find(scalar);
  if (known != last_.end() && known->second.first == position) return known->second.second;
  const Number number = compute(scalar);
  last_[scalar] = {position, number};
  return number;
}

Array Scalars::line(Scalar scalar, Coordinate along, int64_t begin, int64_t end) {
  const int64_t outer = at(along);
  Array values;
  for (at(along) = begin; at(along) < end; ++at(along)) values.push_back(of(scalar));
  at(along) = outer;
  return values;
}

const Array& Scalars::operand_line(Scalar scalar, Coordinate along, int64_t begin, int64_t end) {
  Position position = position_for(scalar);
  position[along - kBatch] = 0;
  const auto [entry, is_new] = lines_.try_emplace({scalar, position, begin, end});
  if (is_new) {
    const int64_t own = std::exchange(memory_.thread, Memory::kManyThreads);
    entry->second = line(scalar, along, begin, end);
    memory_.thread = own;
  }
  return entry->second;
}

const Array& Scalars::dequantized_column(Scalar gemm) {
  const auto [entry, is_new] = by_line_.try_emplace({gemm, at(kBatch), at(kColumn)});
  if (!is_new) return entry->second;
  // A graph of this one column, so that `dequantized_b` stays the only definition of a format.
  const graph::OperandFormat& format = gemm->gemm().b_format;
  const int64_t k = of(gemm->k());
  graph::Graph column;
  std::vector<Array> given;
  const auto input = [&](Scalar operand, loops::Coordinate along, int64_t length) {
    if (operand == nullptr) return graph::Value();
    given.push_back(operand_line(operand, along, 0, length));
    return column.add(graph::Empty{}, {}, {{operand->dtype, {1, 1, length}}});
  };
  const graph::GemmOperands<Scalar> in = gemm->gemm_operands();
  const int64_t blocks = k / format.block.k;
  const graph::Value b =
      dequantized_b(without_rounding(format), {.b = input(in.b, kK, k / format.codes_per_element()),
                                               .zero_points = input(in.zero_points, kKey, blocks),
                                               .scales = input(in.scales, kKey, blocks),
                                               .offsets = input(in.offsets, kKey, blocks),
                                               .table = input(in.table, kKey, 16)});
  Arrays arrays(column);
  for (const graph::Node& node : column.nodes())
    node.id < std::ssize(given) ? arrays.set(node, given[node.id]) : arrays.compute(node, frame_);
  return entry->second = arrays.of(b, frame_);
}

Number Scalars::gemm(Scalar scalar) {
  const graph::Contraction& how = scalar->gemm();
  const graph::GemmOperands<Scalar> in = scalar->gemm_operands();
  const int64_t k = of(scalar->k());
  // A tile takes the range of its first row.
  const auto bound = [&](Scalar steps) {
    const int64_t row = std::exchange(at(kRow), at(kRow) / how.k_ranges->rows * how.k_ranges->rows);
    const int64_t found = std::get<int64_t>(operand_line(steps, kKey, 0, 1)[0]);
    at(kRow) = row;
    return std::min(found * how.k_ranges->step, k);
  };
  const int64_t begin = how.k_ranges ? bound(in.k_begin) : 0,
                end = how.k_ranges ? bound(in.k_end) : k;
  Array scaled;
  if (in.a_scales != nullptr) {
    const int64_t block = how.b_format.block.k;
    scaled = operand_line(in.a, kK, 0, k);
    const Array& scales = operand_line(in.a_scales, kKey, 0, k / block);
    for (int64_t i = 0; i < k; ++i) scaled[i] = as_real(scaled[i]) * as_real(scales[i / block]);
  }
  int64_t matrix = at(kBatch);
  if (in.group_ends != nullptr) {
    matrix = group_of(at(kRow), operand_line(in.group_ends, kKey, 0, of(scalar->groups())));
    if (matrix == of(scalar->groups())) return convert(0, scalar->dtype);
  }
  const Array& a = in.a_scales != nullptr ? scaled : operand_line(in.a, kK, begin, end);
  const int64_t batch = std::exchange(at(kBatch), matrix);
  const Array& b =
      how.b_format.is_quantized() ? dequantized_column(scalar) : operand_line(in.b, kK, begin, end);
  at(kBatch) = batch;
  return dot(scalar->dtype, a, b);
}

const Scalars::Softmax& Scalars::softmax(Scalar attention) {
  const Position query = {at(kBatch), at(kRow)};
  if (softmax_ && softmax_->first == query) return softmax_->second;
  const graph::AttentionOperands<Scalar> in = attention->attention_operands();
  const int64_t keys = of(attention->keys()), width = of(attention->k());
  const auto bound = [&](Scalar given, int64_t absent) {
    return given == nullptr ? absent : std::clamp<int64_t>(std::get<int64_t>(of(given)), 0, keys);
  };
  const int64_t begin = bound(in.key_begin, 0), end = bound(in.key_end, keys);
  const graph::Attention& how = attention->attention();
  const bool needs_bias =
      in.bias != nullptr && (in.needs_bias == nullptr || as_real(of(in.needs_bias)) != 0);
  std::vector<double> scores;
  double row_max = -INFINITY, row_sum = 0;
  for (at(kKey) = begin; at(kKey) < end; ++at(kKey)) {
    const Number product =
        dot(DType::F64, operand_line(in.q, kK, 0, width), operand_line(in.k, kK, 0, width));
    score_ = as_real(product) * how.scale;
    const double modified = in.score_mod != nullptr ? as_real(of(in.score_mod)) : score_,
                 bias = needs_bias ? as_real(of(in.bias)) : 0;
    scores.push_back(how.bias_replaces && bias < graph::kMaskingBias ? bias : modified + bias);
    row_max = std::max(row_max, scores.back());
  }
  at(kKey) = 0;
  for (double& score : scores)
    row_sum += score = std::exp(score - (row_max == -INFINITY ? 0 : row_max));
  const auto weight = [&](double each) { return Number(row_sum == 0 ? 0 : each / row_sum); };
  softmax_ = {query, {begin, mapped(scores, weight), row_max + std::log(row_sum)}};
  return softmax_->second;
}

Number Scalars::compute(Scalar scalar) {
  const std::vector<Scalar>& operands = scalar->operands;
  const auto row = [&] { return line(operands[0], kColumn, 0, of(scalar->extent())); };
  switch (scalar->kind) {
    case Kind::Constant: return scalar->number();
    case Kind::Formula: return convert(of(scalar->index), scalar->dtype);
    case Kind::Load: {
      for (const Scalar check : scalar->inputs) of(check);
      if (of(scalar->guard) == 0) return convert(0, scalar->dtype);
      return memory_.read(scalar->buffer(), of(scalar->index));
    }
    case Kind::Apply:
      return apply(scalar->op(), scalar->dtype, operands.back()->dtype,
                   mapped(operands, [&](Scalar operand) { return of(operand); }), frame_.fault);
    case Kind::Checked:
      return checked(of(operands[0]), of(scalar->extent()), of(scalar->guard) != 0,
                     !scalar->may_fail(), frame_.fault);
    case Kind::Reduce: return reduced(scalar->combiner(), operands[0]->dtype, row());
    case Kind::Rank: return of_rank(of(scalar->rank()), row());
    case Kind::Scan: {
      const auto [entry, is_new] = by_line_.try_emplace({scalar, at(kBatch), at(kRow)});
      if (is_new) entry->second = scanned(scalar->combiner(), scalar->dtype, row());
      return entry->second.at(at(kColumn));
    }
    case Kind::Order: {
      const auto [order, is_new] = by_line_.try_emplace({scalar, at(kBatch), at(kRow)});
      if (is_new)
        order->second = order_of(line(scalar->operands[0], kColumn, 0, of(scalar->extent())));
      return order->second.at(at(kColumn));
    }
    case Kind::Fourier: {
      const auto [entry, is_new] = by_line_.try_emplace({scalar, at(kBatch), at(kRow)});
      if (is_new) {
        const int64_t n = of(scalar->extent());
        entry->second = fourier_part(scalar->is_imaginary(), scalar->dtype,
                                     line(operands[0], kK, 0, n), line(operands[1], kK, 0, n), n);
      }
      return entry->second.at(at(kColumn));
    }
    case Kind::Search:
      return bisected(of(scalar->extent()), [&](int64_t k) {
        return as_real(line(scalar->operands[0], kK, k, k + 1)[0]) != 0;
      });
    case Kind::Segment: {
      const auto bound = [&](int operand) {
        return std::get<int64_t>(of(scalar->operands[operand]));
      };
      return reduced(scalar->combiner(), scalar->dtype,
                     line(scalar->operands[0], kK, bound(1), bound(2)));
    }
    case Kind::Score: return convert(score_, scalar->dtype);
    case Kind::LogSumExp: return convert(softmax(operands[0]).log_sum_exp, scalar->dtype);
    case Kind::Gemm: return gemm(scalar);
    case Kind::Attention: {
      const Softmax& found = softmax(scalar);
      if (scalar->attention().empty_gives_nan && found.log_sum_exp == -INFINITY) return NAN;
      return dot(scalar->dtype, found.weights,
                 operand_line(scalar->attention_operands().v, kKey, found.first_key,
                              found.first_key + std::ssize(found.weights)));
    }
  }
  return {};
}

}  // namespace flyback::interpreter
