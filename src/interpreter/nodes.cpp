#include "interpreter/nodes.h"

#include "base/error.h"
#include "base/util.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "interpreter/elements.h"

namespace flyback::interpreter {
namespace {

using namespace graph;

class Computation {
 public:
  Computation(const Node& node, Arrays& arrays, const Frame& frame)
      : node_(node),
        frame_(frame),
        type_(node.results[0]),
        count_(frame.value_of(Value{&node}.count())) {
    for (const Value operand : node.operands) in_.push_back(&arrays.of(operand, frame));
  }

  std::vector<Array> results() {
    return std::visit([&](const auto& primitive) { return of(primitive); }, node_.primitive);
  }

 private:
  /// Calls `visit` with each position's number and the source's offset there, or -1 if it has none.
  /// The index operands start at `first_lookup`.
  void follow(const IndexMap& map, const Shape& extents, size_t first_lookup, bool clamps,
              const Shape& over, const std::function<void(size_t, int64_t)>& visit) const {
    const Shape& source = node_.operands[0].shape();
    const Expr offset = offset_of(map.indices, contiguous_strides(source));
    const int64_t elements = frame_.value_of(element_count(source));
    const bool guard_looks_up = map.guard.uses(~uint64_t{0} << kFirstLookup);
    size_t position = 0;
    std::vector<int64_t> lookups(extents.size());
    for_each_position(over, frame_, [&](const std::vector<int64_t>& axes) {
      const auto index_of = [&](int64_t id) {
        return id < kFirstLookup ? axes.at(id) : lookups.at(id - kFirstLookup);
      };
      const bool matters = guard_looks_up || frame_.value_of(map.guard, index_of) != 0;
      for (size_t i = 0; i < lookups.size(); ++i) {
        lookups[i] = checked((*in_[first_lookup + i])[position], frame_.value_of(extents[i]),
                             matters, clamps, frame_.fault);
      }
      const bool exists = frame_.value_of(map.guard, index_of) != 0;
      // A view may reach outside where a later one's guard excludes it.
      const int64_t at = exists ? frame_.value_of(offset, index_of) : -1;
      visit(position++, at < elements ? std::max<int64_t>(at, -1) : -1);
    });
  }

  template <class Function>
  Array by_row(Function of_row) const {
    const int64_t length = frame_.value_of(node_.operands[0].size(-1));
    const Shape& shape = node_.operands[0].shape();
    Array results;
    const int64_t rows = frame_.value_of(element_count(std::span(shape).first(shape.size() - 1)));
    for (int64_t row = 0; row < rows; ++row)
      std::ranges::copy(of_row(std::span(*in_[0]).subspan(row * length, length)),
                        back_inserter(results));
    return results;
  }

  std::vector<Array> of(const Empty&) const { return {Array(count_, poison(type_.dtype))}; }
  std::vector<Array> of(const Stage&) const { return {*in_[0]}; }
  std::vector<Array> of(const Fill& fill) const {
    return {Array(count_, convert(fill.number, type_.dtype))};
  }

  std::vector<Array> of(const Iota& iota) const {
    Array result;
    for_each_position(type_.shape, frame_, [&](const std::vector<int64_t>& axes) {
      const int64_t value = frame_.value_of(iota.formula, [&](int64_t id) { return axes.at(id); });
      result.push_back(convert(value, type_.dtype));
    });
    return {result};
  }

  std::vector<Array> of(const Map& map) const {
    Array result(count_), operands(in_.size());
    for (int64_t i = 0; i < count_; ++i) {
      for (size_t j = 0; j < in_.size(); ++j) operands[j] = (*in_[j])[i];
      result[i] = apply(map.op, type_.dtype, node_.operands.back().dtype(), operands, frame_.fault);
    }
    return {result};
  }

  std::vector<Array> of(const Reindex& view) const {
    Array result(count_, convert(0, type_.dtype));
    follow(view.map, view.extents, 1, view.clamps, type_.shape, [&](size_t position, int64_t from) {
      if (from >= 0) result[position] = (*in_[0])[from];
    });
    return {result};
  }

  std::vector<Array> of(const Scatter& scatter) const {
    Array result = *in_[0];
    const auto update = [&](size_t position, int64_t to) {
      if (to < 0) return;
      const Number& given = (*in_[1])[position];
      result[to] = scatter.combiner ? apply(joining_op(*scatter.combiner), type_.dtype, type_.dtype,
                                            std::array{result[to], given}, frame_.fault)
                                    : given;
    };
    follow(scatter.map, scatter.extents, 2, false, node_.operands[1].shape(), update);
    return {result};
  }

  std::vector<Array> of(const Reduce& reduce) const {
    const auto with = [&](Combiner combiner) {
      return by_row([&](auto row) { return Array{reduced(combiner, type_.dtype, row)}; });
    };
    if (!finds_index(reduce.combiner)) return {with(reduce.combiner)};
    return {with(reduce.combiner == Combiner::ArgMax ? Combiner::Max : Combiner::Min),
            with(reduce.combiner)};
  }

  std::vector<Array> of(const Scan& scan) const {
    return {by_row([&](auto row) { return scanned(scan.combiner, type_.dtype, row); })};
  }

  std::vector<Array> of(const Rank& rank) const {
    return {by_row([&](auto row) {
      return Array{of_rank(frame_.value_of(rank.rank), {row.begin(), row.end()})};
    })};
  }

  std::vector<Array> of(const Order&) const { return {by_row(order_of)}; }

  std::vector<Array> of(const Fourier&) const {
    const Array zeros(in_[0]->size(), 0.0);
    const std::span<const Number> im = in_.size() > 1 ? *in_[1] : zeros;
    const auto part = [&](bool is_imaginary) {
      return by_row([&](std::span<const Number> re) {
        return fourier_part(is_imaginary, type_.dtype, re,
                            im.subspan(re.data() - in_[0]->data(), re.size()),
                            frame_.value_of(type_.shape.back()));
      });
    };
    return {part(false), part(true)};
  }

  std::vector<Array> of(const Search& search) const {
    const Value sorted = node_.operands[0];
    const int64_t n = frame_.value_of(sorted.size(1)), m = frame_.value_of(type_.shape[1]);
    Array result(count_);
    for (int64_t i = 0; i < count_; ++i) {
      result[i] = bisected(n, [&](int64_t k) {
        const std::array pair = {(*in_[1])[i], (*in_[0])[i / m * n + k]};
        return as_real(apply(search.right ? Op::Less : Op::LessEqual, DType::Bool, sorted.dtype(),
                             pair, frame_.fault)) == 0;
      });
    }
    return {result};
  }

  std::vector<Array> of(const SegmentReduce& reduce) const {
    const int64_t width = frame_.value_of(type_.shape[1]);
    Array result(count_);
    for (int64_t i = 0; i < count_; ++i) {
      const auto bound = [&](int operand) { return std::get<int64_t>((*in_[operand])[i / width]); };
      Array items;
      for (int64_t k = bound(1); k < bound(2); ++k)
        items.push_back(in_[0]->at(k * width + i % width));
      result[i] = reduced(reduce.combiner, type_.dtype, items);
    }
    return {result};
  }

  std::vector<Array> of(const Contraction& how) const {
    const GemmOperands<const Array*> in = how.named(in_);
    const int64_t m = frame_.value_of(type_.shape[1]), n = frame_.value_of(type_.shape[2]),
                  k = frame_.value_of(node_.operands[0].size(2));
    Array result(count_);
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t row = i / n;
      const int64_t matrix = in.group_ends != nullptr ? group_of(row, *in.group_ends) : row / m,
                    column = matrix * n + i % n;
      if (in.group_ends != nullptr && matrix == std::ssize(*in.group_ends)) {
        result[i] = convert(0, type_.dtype);
        continue;
      }
      const auto bound = [&](const Array* steps) {
        return std::min(std::get<int64_t>((*steps)[row]) * how.k_ranges->step, k);
      };
      const int64_t begin = how.k_ranges ? bound(in.k_begin) : 0,
                    length = (how.k_ranges ? bound(in.k_end) : k) - begin;
      result[i] = dot(type_.dtype, std::span(*in.a).subspan(row * k + begin, length),
                      std::span(*in.b).subspan(column * k + begin, length));
    }
    return {result};
  }

  template <class Other>
  std::vector<Array> of(const Other&) const {
    fail("the interpreter cannot compute {}", node_.str(""));
  }

  const Node& node_;
  const Frame& frame_;
  const Type& type_;
  int64_t count_;
  std::vector<const Array*> in_;
};

}  // namespace

void Arrays::compute(const Node& node, const Frame& frame) {
  results_[node.id] = Computation(node, *this, frame).results();
}

void Arrays::start_loop(const Node& end, const Frame& frame) {
  const Value begin = end.operands[0];
  results_[end.id].assign(end.results.size(), {});
  for (const int i : sequence(begin.as<LoopBegin>()->carried))
    results_[end.id][i + 1] = of(begin.operand(i), frame);
}

void Arrays::begin_turn(const Node& end, const Frame& frame) {
  const Node& begin = *end.operands[0].node;
  const LoopBegin& loop = *begin.as<LoopBegin>();
  std::vector<Array> own(results_[end.id].begin(), results_[end.id].begin() + loop.carried + 1);
  for (const Value rows : std::span(begin.operands).subspan(loop.carried)) {
    const int64_t length = frame.value_of(element_count(std::span(rows.shape()).subspan(1)));
    const auto first = of(rows, frame).begin() + frame.value_of(loop.counter) * length;
    own.emplace_back(first, first + length);
  }
  results_[begin.id] = std::move(own);
}

void Arrays::end_turn(const Node& end, const Frame& frame) {
  for (int i = 1; i < std::ssize(end.results); ++i) {
    Array& result = results_[end.id][i];
    if (i <= end.operands[0].as<LoopBegin>()->carried) result.clear();
    std::ranges::copy(of(end.operands[i + 1], frame), back_inserter(result));
  }
}

const Array& Arrays::of(Value value, const Frame& frame) {
  std::vector<Array>& results = results_[value.node->id];
  if (frame.value_of(value.node->condition) == 0) {
    results.resize(value.node->results.size());
    results[value.result].assign(frame.value_of(value.count()), poison(value.dtype()));
  }
  return results.at(value.result);
}

void for_each_position(const Shape& shape, const Frame& frame,
                       const std::function<void(const std::vector<int64_t>&)>& visit) {
  const auto extents = mapped(shape, [&](Expr size) { return frame.value_of(size); });
  std::vector<int64_t> axes(shape.size());
  for (int64_t left = frame.value_of(element_count(shape)); left > 0; --left) {
    visit(axes);
    for (size_t axis = axes.size(); axis-- > 0 && ++axes[axis] == extents[axis];) axes[axis] = 0;
  }
}

GraphPtr spelled_out(const Graph& graph) {
  const auto spell = [](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    if (const auto* how = old.as<Attention>()) {
      const Attended unfused = unfused_attention(*how, how->named(in));
      return {unfused.output, unfused.log_sum_exp};
    }
    if (old.as<Contraction>() == nullptr || !old.as<Contraction>()->b_format.is_quantized())
      return {};
    const Contraction& how = *old.as<Contraction>();
    const GemmOperands<Value> quantized = how.named(in);
    Contraction plain;
    const std::vector<Value> operands =
        as_list(GemmOperands<Value>{.a = dequantized_a(how.b_format, quantized),
                                    .b = dequantized_b(without_rounding(how.b_format), quantized),
                                    .group_ends = quantized.group_ends},
                plain.given);
    return {in[0].graph().add(plain, operands, old.results)};
  };
  return rebuild(*rebuild(graph, spell));
}

int64_t group_of(int64_t row, const Array& ends) {
  return std::ranges::count_if(ends,
                               [&](const Number& end) { return std::get<int64_t>(end) <= row; });
}

OperandFormat without_rounding(OperandFormat format) {
  format.dtype = DType::F64;
  return format;
}

}  // namespace flyback::interpreter
