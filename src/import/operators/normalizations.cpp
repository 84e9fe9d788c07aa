// Normalization layers, norms and distances.
#include <cmath>

#include "base/error.h"
#include "base/util.h"
#include "graph/products.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

std::vector<int> last_axes(int rank, size_t count) {
  const std::vector<int> all = sequence(rank);
  return {all.end() - static_cast<ptrdiff_t>(std::min(count, all.size())), all.end()};
}

struct Standardized {
  Value values, mean, inverse_deviation, variance;
};

Standardized standardize(Value rows, Value eps) {
  const auto [centre, squared_deviations] = moments(rows);
  const Value variance = squared_deviations / iota(rows.graph(), rows.size(-1), centre.dtype());
  const Value inverse = map(Op::Rsqrt, {variance + eps});
  return {(widen(rows) - centre) * inverse, centre, inverse, variance};
}

Value epsilon(const Call& c, double otherwise = 1e-5) {
  return c.operand("eps", c.self().dtype(), otherwise);
}

/// Applies the optional weight and bias, each seen with `shape`.
Value affine(const Call& c, Value x, const Shape& shape) {
  if (c.has("weight")) x = x * reshape(c.tensor("weight"), shape);
  return c.has("bias") ? x + reshape(c.tensor("bias"), shape) : x;
}

Shape per_channel(Value x) { return with_size(Shape(x.rank(), 1), 1, x.size(1)); }

void give_with_statistics(Call& c, Value values, const Standardized& found) {
  c.give(values);
  c.give(found.mean);
  c.give(found.inverse_deviation);
}

/// Moves the running statistics towards those found, which have the channels after any batch axis.
void update_running_statistics(const Call& c, const Standardized& found) {
  const auto update = [&](Call::Name name, Value each) {
    const auto* running = c[name].as<Tensor>();
    if (running == nullptr) return;
    const Value now =
        reshape(mean(each.rank() == 3 ? transpose(select(each, 2, 0)) : each), running->shape());
    const Value momentum = c.operand("momentum", now.dtype());
    running->write(now * momentum + running->read() * (1 - momentum));
  };
  const Value count = c.formula(found.values.size(-1), found.variance.dtype());
  update("running_mean", found.mean);
  update("running_var", found.variance * count / (count - 1));
}

void layer_norm(Call& c) {
  const Value x = c.self(),
              rows = merge_last(x, last_axes(x.rank(), c.sizes("normalized_shape").size()));
  const Standardized found = standardize(rows, epsilon(c));
  give_with_statistics(c, reshape(affine(c, found.values, {rows.size(-1)}), x.shape()), found);
}

void rms_norm(Call& c) {
  const Value x = c.self();
  const Value rows = widen(merge_last(x, last_axes(x.rank(), c.sizes("normalized_shape").size())));
  const Value inverse =
      map(Op::Rsqrt, {mean(rows * rows) + epsilon(c, x.dtype() == DType::F64 ? 0x1p-52 : 0x1p-23)});
  c.give(reshape(affine(c, rows * inverse, {rows.size(-1)}), x.shape()));
  c.give(inverse);
}

void group_norm(Call& c, Expr groups) {
  const Value x = c.self();
  const Expr width =
      element_count(std::span(require_axes(x.shape(), 2)).subspan(2)) * (x.size(1) / groups);
  const Standardized found = standardize(reshape(x, {x.size(0), groups, width}), epsilon(c));
  // In the input's own shape, so that the result can keep the input's layout.
  const auto spread = [&](Value per_group) {
    return reindex(per_group, x.shape(), [&](const Indices& at) {
      return Indices{at[0], at[1] / (x.size(1) / groups), 0};
    });
  };
  const Value values = (widen(x) - spread(found.mean)) * spread(found.inverse_deviation);
  give_with_statistics(c, affine(c, values, per_channel(x)), found);
  update_running_statistics(c, found);
}

void batch_norm_with_running_statistics(Call& c) {
  const Value x = widen(c.self());
  const auto statistic = [&](Call::Name name) {
    return reshape(cast(c.tensor(name), x.dtype()), per_channel(x));
  };
  Value gain = map(Op::Rsqrt, {statistic("running_var") + epsilon(c)});
  if (c.has("weight")) gain = gain * statistic("weight");
  const Value shift = statistic("running_mean") * gain;
  c.give(x * gain + (c.has("bias") ? statistic("bias") - shift : -shift));
  if (c.wants_more() && element_count(c.shape()) == 0) {
    while (c.wants_more()) c.give(c.constant(0, c.dtype()));
  }
}

void batch_norm(Call& c) {
  if (c.self().rank() < 2) return c.give(c.self());  // Eager takes such a tensor if it is empty.
  if (!c.flag("training")) return batch_norm_with_running_statistics(c);
  const Value x = c.self(), channels_first = move_axis(x, 1, 0);
  const Standardized found =
      standardize(merge_last(channels_first, last_axes(x.rank(), x.rank() - 1)), epsilon(c));
  const Value values = move_axis(reshape(found.values, channels_first.shape()), 0, 1);
  give_with_statistics(c, affine(c, values, per_channel(x)), found);
  update_running_statistics(c, found);
}

Value vector_norm(const Call& c, double p) {
  return norm(merge_last(cast(c.self(), c.dtype()), c.axes("dim", c.self().rank())), p);
}

Value matrix_norm(const Call& c) {
  const Value x = cast(c.self(), c.dtype());
  const std::vector<int> axes = c.has("dim") ? c.axes("dim", x.rank()) : last_axes(x.rank(), 2);
  if (!c.has("ord") || c["ord"].as<std::string>() != nullptr) {
    if (c.word("ord", "fro") == "fro") return norm(merge_last(x, axes), 2);
  } else if (const double p = c.real("ord"); std::abs(p) != 2) {
    const int summed = axes.at(std::isinf(p) ? 1 : 0), other = axes.at(std::isinf(p) ? 0 : 1);
    const Value sums = move_axis(norm(move_axis(x, summed, -1), 1), -1, summed);
    return norm(move_axis(sums, other, -1), std::copysign(INFINITY, p));
  }
  unsupported("this norm needs singular values");
}

/// All but `dim`. For weight normalization, -1 is no axis.
std::vector<int> other_axes(const Call& c) {
  std::vector<int> others = sequence(c.self().rank());
  std::erase(others, c.integer("dim", 0));
  return others;
}

/// |a - b|^2 = |a|^2 + |b|^2 - 2 a . b, which cancels for near points, as it does in eager.
Value distances_by_gemm(const Call& c) {
  const Value a = c.self(), b = c.tensor("x2");
  const auto squares = [](Value points) { return sum(widen(points) * widen(points)); };
  const Value products = contract(a, b, {.tf32 = c.context.tf32_products});
  return map(Op::Sqrt, {maximum(squares(a) + transpose(squares(b)) - products * 2, 0)});
}

/// Eager uses a GEMM in mode 1, never in mode 2, and by default for more than 25 points.
Value distances(const Call& c) {
  constexpr int64_t kMostDirectPoints = 25;
  const Value a = c.self(), b = c.tensor("x2");
  const int64_t mode = c.integer("compute_mode", 0);
  const bool has_many = max(a.size(-2), b.size(-2))->low > kMostDirectPoints;
  if (c.real("p", 2) == 2 && (mode == 1 || (mode == 0 && has_many))) return distances_by_gemm(c);
  return norm(unsqueeze(widen(a), -2) - unsqueeze(b, -3), c.real("p", 2));
}

Value condensed_distances(const Call& c) {
  const Value x = c.self();
  const Expr n = require_axes(x.shape(), 2)[0], pairs = c.shape().at(0);
  if (pairs == 0) return c.constant(0, c.dtype());
  const Indices at = axes_of({n, n});
  const Expr place = at[0] * n - at[0] * (at[0] + 1) / 2 + at[1] - at[0] - 1;
  const Value all = reshape(norm(unsqueeze(widen(x), 1) - x, c.real("p", 2)), {n, n});
  return scatter(c.constant(0, all.dtype(), {pairs}), all, {{{place}, less(at[0], at[1])}});
}

}  // namespace

void add_normalizations(Operators& ops) {
  ops.define("layer_norm native_layer_norm", layer_norm);
  ops.define("rms_norm _fused_rms_norm", rms_norm);
  ops.define("group_norm", [](Call& c) { group_norm(c, c.size("num_groups")); });
  ops.define("native_group_norm", [](Call& c) { group_norm(c, c.size("group")); });
  ops.define(
      "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
      "_batch_norm_no_update cudnn_batch_norm",
      batch_norm);
  ops.define("instance_norm", [](Call& c) {
    if (!c.flag("use_input_stats")) return batch_norm_with_running_statistics(c);
    group_norm(c, c.self().size(1));
  });

  ops.add("linalg_vector_norm", [](Call& c) { return vector_norm(c, c.real("ord", 2)); });
  ops.add("norm frobenius_norm", [](Call& c) { return vector_norm(c, c.real("p", 2)); });
  ops.add("linalg_matrix_norm", matrix_norm);
  ops.add("linalg_norm", [](Call& c) {
    const bool of_matrix = c.has("ord") && c.axes("dim", c.self().rank()).size() == 2;
    return of_matrix ? matrix_norm(c) : vector_norm(c, c.real("ord", 2));
  });
  ops.add("renorm", [](Call& c) {
    const int axis = c.axis("dim", c.self().rank());
    const Value slices = move_axis(c.self(), axis, 0);
    const Value rows = merge_last(slices, last_axes(slices.rank(), slices.rank() - 1));
    const Value size = norm(rows, c.real("p")), most = c.operand("maxnorm", rows.dtype());
    return move_axis(reshape(rows * where(size > most, most / (size + 1e-7), 1), slices.shape()), 0,
                     axis);
  });
  ops.add("_weight_norm", [](Call& c) {
    const Value v = c.self();
    return v *
           (c.tensor("g") / reshape(norm(merge_last(v, other_axes(c)), 2), c.tensor("g").shape()));
  });
  ops.add("norm_except_dim",
          [](Call& c) { return norm(merge_last(c.self(), other_axes(c)), c.real("pow", 2)); });
  ops.add("dist", [](Call& c) {
    const Value gap = widen(c.self()) - c.tensor("other");
    return norm(reshape(gap, {gap.count()}), c.real("p", 2));
  });
  ops.add("pairwise_distance", [](Call& c) {
    const Value gap =
        widen(cast(c.self(), c.dtype())) - c.tensor("x2") + c.operand("eps", c.dtype(), 1e-6);
    return norm(gap.rank() == 0 ? reshape(gap, {1}) : gap, c.real("p", 2));
  });
  ops.add("cdist _cdist_forward", distances);
  ops.add("_euclidean_dist", distances_by_gemm);
  ops.add("pdist _pdist_forward", condensed_distances);
  ops.add("cosine_similarity", [](Call& c) {
    const Shape shape = broadcast_shape(std::vector{c.self(), c.tensor("x2")});
    const auto unit = [&](Value x) {
      x = merge_last(expand(widen(x), shape), {c.axis("dim", static_cast<int>(shape.size()), 1)});
      return x / maximum(norm(x, 2), epsilon(c, 1e-8));
    };
    return sum(unit(c.self()) * unit(c.tensor("x2")));
  });
}

}  // namespace flyback::import
