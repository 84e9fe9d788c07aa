// Matrix products and attention.
#include <cmath>

#include "base/error.h"
#include "base/util.h"
#include "graph/products.h"
#include "graph/reducing.h"
#include "import/microscaling.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

/// Left [..., m, k] times right [..., n, k], both as `dtype`, which autocast may have narrowed.
Value product(const Call& c, Value left, Value right, DType dtype) {
  return contract(cast(left, dtype), cast(right, dtype), {.tf32 = c.context.tf32_products});
}

/// `torch.matmul`, in the accumulator's dtype, and with a unit axis for each vector.
Value matmul(const Call& c, Value a, Value b, DType dtype) {
  return product(c, a.rank() == 1 ? unsqueeze(a, 0) : a,
                 b.rank() == 1 ? unsqueeze(b, 0) : transpose(b), dtype);
}

Value matmul_of(const Call& c, size_t first) {
  const Value a = c.tensor_at(first), b = c.tensor_at(first + 1);
  if (a.dtype() == DType::U8 && b.dtype() == DType::I8 && b.rank() == 2 &&
      c.dtype() == DType::I32) {
    // Moved into int8's range, it can use the kernels for bytes.
    const Value signed_part = matmul(c, cast(a, DType::I32) - 128, b, DType::I8);
    return signed_part + transpose(sum(cast(transpose(b), DType::I32))) * 128;
  }
  const DType given = promote(a.dtype(), b.dtype());
  // A result that is wider than the operands is their accumulator.
  return matmul(c, a, b, accumulator_of(given) == c.dtype() ? given : c.dtype());
}

/// `beta * self + alpha * term`. With a beta of 0, `self` is not read.
Value accumulate(const Call& c, Value term) {
  const auto scaled = [&](Value x, Call::Name name) {
    const Value factor = c.operand(name, term.dtype(), 1);
    const std::optional<Number> known = uniform_number(factor);
    return known && as_real(*known) == 1 ? x : x * factor;
  };
  const std::optional<Number> beta = uniform_number(c.operand("beta", DType::F64, 1));
  if (beta && as_real(*beta) == 0) return scaled(term, "alpha");
  return scaled(term, "alpha") + scaled(cast(cast(c.self(), c.dtype()), term.dtype()), "beta");
}

Value linear_layer(const Call& c) {
  const Value weight = c.tensor("weight");
  const Value y = matmul(c, c.self(), weight.rank() == 1 ? weight : transpose(weight), c.dtype());
  return c.has("bias") ? y + cast(c.tensor("bias"), c.dtype()) : y;
}

/// A float8 product's scale for all of an operand, or for each position along `axis` of the result.
Value scale_along(const Call& c, Value scale, int axis) {
  if (scale.count() == 1) return reshape(scale, {});
  const Shape shape = with_size({1, 1}, axis, c.shape().at(axis));
  if (scale.shape() != shape && scale.shape() != Shape{shape[axis]})
    unsupported("only scales for a whole tensor or for each row are supported");
  return reshape(scale, shape);
}

/// The extent along K, and along N if it is not 1, of what shares a scale in block float8.
constexpr int64_t kScaledBlock = 128;

/// The scales are [M, K / 128], and [N, K / 128] or [N / 128, K / 128]. The last may be padded.
Value block_scaled_product(Value left, Value right, Value left_scale, Value right_scale) {
  const Expr m = left.size(0), n = right.size(0), blocks = left.size(1) / kScaledBlock;
  const int64_t block_n = right_scale.size(0) == n ? 1 : kScaledBlock;
  const auto covers = [&](Value scale, Expr rows, int64_t padding) {
    return scale.rank() == 2 && scale.dtype() == DType::F32 && scale.size(0) == rows &&
           (scale.size(1) == blocks || scale.size(1) == ceil_div(blocks, padding) * padding);
  };
  if (!divides(kScaledBlock, left.size(1)) || left.dtype() != DType::E4M3 ||
      right.dtype() != DType::E4M3 || !covers(left_scale, m, 1) ||
      !covers(right_scale, ceil_div(n, block_n), block_n == 1 ? 1 : 4))
    unsupported("scales must be for a tensor, for rows, or for e4m3 in blocks of 128");
  const OperandFormat format{.codes = OperandFormat::Codes::E4M3, .block = {1, kScaledBlock}};
  const auto per_row = [&](Value scale, Expr rows, int64_t block) {
    return reindex(scale, {1, rows, blocks},
                   [&](const Indices& at) { return Indices{at[1] / block, at[2]}; });
  };
  return select(gemm({.b_format = format}, {.a = unsqueeze(left, 0),
                                            .b = unsqueeze(right, 0),
                                            .scales = per_row(right_scale, n, block_n),
                                            .a_scales = per_row(left_scale, m, 1)}),
                0, 0);
}

/// Adds the bias of a `_scaled_mm`, and fits the sum to its dtype.
Value finish_scaled(const Call& c, Value y) {
  if (c.has("bias")) y = y + reshape(c.tensor("bias"), {y.size(1)});
  if (!is_float8(c.dtype())) return y;
  if (c.has("scale_result")) unsupported("a scale for its result is not supported");
  const double largest = largest_finite(c.dtype());
  return c.context.on_cpu ? y : clamp(y, -largest, largest);  // cuBLAS saturates.
}

/// With `has_blocks`, the right scale is as `block_scaled_product` takes it.
Value scaled_product(const Call& c, Value left_scale, Value right_scale, bool has_blocks) {
  const Value left = c.self(), right = c.tensor("mat2");
  if (!is_float8(left.dtype()) || !is_float8(right.dtype()))
    unsupported("its operands must be float8");
  return finish_scaled(
      c, has_blocks
             ? block_scaled_product(left, transpose(right), left_scale, right_scale)
             : contract(left, transpose(right), {.fast_accumulation = c.flag("use_fast_accum")}) *
                   scale_along(c, left_scale, 0) * scale_along(c, right_scale, 1));
}

/// MX has an e8m0 for each 32 along K, and NVFP4 an e4m3 for each 16.
Value microscaled_product(const Call& c, Value left_scale, Value right_scale, bool is_swizzled) {
  const int64_t block = left_scale.dtype() == DType::U8 ? 32 : 16;
  return contract(microscaled(c.self(), left_scale, block, is_swizzled),
                  microscaled(transpose(c.tensor("mat2")), right_scale, block, is_swizzled));
}

/// The same with the kind of scales told by their shapes.
Value scaled_product_by_shape(const Call& c) {
  const Value left = c.tensor("scale_a"), right = c.tensor("scale_b");
  if (bytes_of(left.dtype()) == 1)
    return finish_scaled(c, microscaled_product(c, left, right, true));
  const bool has_blocks =
      left.rank() == 2 && right.rank() == 2 &&
      (left.size(1) != 1 || (right.count() != 1 && right.size(1) != c.shape().at(1)));
  return scaled_product(c, left, has_blocks ? transpose(right) : right, has_blocks);
}

/// The same with lists of scales, and a recipe for each.
Value scaled_product_by_recipe(const Call& c) {
  const Shape of_tensor = {0}, of_rows = {1}, of_1x128 = {4}, of_128x128 = {5};
  const Shape left = c.sizes("recipe_a"), right = c.sizes("recipe_b");
  if (!c.sizes("contraction_dim").empty())
    unsupported("its argument 'contraction_dim' is not supported");
  const Shape of_1x16 = {2}, of_1x32 = {3}, in_two_levels = {2, 0};
  if (left == right && (left == of_1x16 || left == of_1x32 || left == in_two_levels)) {
    const std::vector<Value> a = c.tensors("scale_a"), b = c.tensors("scale_b");
    const bool is_swizzled = contains(c.sizes("swizzle_a"), Expr(1));
    if (is_swizzled != contains(c.sizes("swizzle_b"), Expr(1)))
      unsupported("the scales of both sides must be swizzled alike");
    const Value y = microscaled_product(c, a.at(0), b.at(0), is_swizzled);
    return finish_scaled(
        c, left == in_two_levels ? y * reshape(a.at(1), {}) * reshape(b.at(1), {}) : y);
  }
  const bool has_blocks = left == of_1x128 && (right == of_1x128 || right == of_128x128);
  for (const Shape& recipe : {left, right}) {
    if (!has_blocks && recipe != of_tensor && recipe != of_rows)
      unsupported("scales must be for a tensor, for rows, for MX, for NVFP4 or for blocks of 128");
  }
  const Value right_scale = c.tensors("scale_b").at(0);
  return scaled_product(c, c.tensors("scale_a").at(0),
                        right == of_128x128 ? transpose(right_scale) : right_scale, has_blocks);
}

/// A tensor with one letter for each axis.
struct Labelled {
  Value value;
  std::string labels;

  bool has(char label) const { return contains(labels, label); }
  /// The view with these axes in this order and shape. Those that it lacks are broadcast.
  View view(const std::string& order, const Shape& shape) const {
    const Indices at = axes_of(shape);
    return {shape, {mapped(sequence(labels.size()), [&](int axis) {
              return value.size(axis) == 1 ? 0 : at.at(order.find(labels[axis]));
            })}};
  }
  Value arranged(const std::string& order, const std::map<char, Expr>& sizes) const {
    return reindex(value, view(order, mapped(order, [&](char label) { return sizes.at(label); })));
  }
};

/// Multiplies two tensors, and sums over the labels that are not `kept`.
Labelled contract_pair(const Call& c, const Labelled& a, const Labelled& b, const std::string& kept,
                       const std::map<char, Expr>& sizes) {
  std::string batch, rows, columns, summed;
  for (const auto& [label, size] : sizes) {
    if (!a.has(label) && !b.has(label)) continue;
    (!contains(kept, label) ? summed
     : !a.has(label)        ? columns
     : !b.has(label)        ? rows
                            : batch) += label;
  }
  const auto shape_of = [&](const std::string& labels) {
    return mapped(labels, [&](char label) { return sizes.at(label); });
  };
  const auto as_matrices = [&](const Labelled& x, const std::string& own) {
    return reshape(x.arranged(batch + own + summed, sizes),
                   {element_count(shape_of(batch)), element_count(shape_of(own)),
                    element_count(shape_of(summed))});
  };
  const std::string labels = batch + rows + columns;
  const Value result = product(c, as_matrices(a, rows), as_matrices(b, columns), c.dtype());
  return {reshape(cast(result, c.dtype()), shape_of(labels)), labels};
}

Value einsum(const Call& c, std::vector<Labelled> operands, const std::string& output) {
  std::map<char, Expr> sizes;
  for (const auto& [value, labels] : operands) {
    if (std::ssize(labels) != value.rank()) fail("its equation does not fit its operands");
    for (int axis = 0; axis < value.rank(); ++axis) {
      Expr& size = sizes.try_emplace(labels[axis], 1).first->second;
      if (size == 1) size = value.size(axis);
    }
  }
  if (operands.size() == 1) operands.push_back({c.constant(1, c.dtype()), ""});
  Labelled result = operands.at(0);
  for (size_t i = 1; i < operands.size(); ++i) {
    std::string kept = output;
    for (size_t later = i + 1; later < operands.size(); ++later) kept += operands[later].labels;
    result = contract_pair(c, result, operands[i], kept, sizes);
  }
  return result.arranged(output, sizes);
}

/// `count` labels that no equation uses. They end alike, as broadcasting needs.
std::string unnamed_axes(ptrdiff_t count, char last = 32) {
  std::string labels;
  for (ptrdiff_t i = count - 1; i >= 0; --i) labels += static_cast<char>(last - i);
  return labels;
}

void einsum_equation(Call& c) {
  std::string equation = c.word("equation");
  std::erase(equation, ' ');
  const auto spelled_out = [](std::string labels, size_t rank) {
    const size_t dots = labels.find("...");
    if (dots == std::string::npos) return labels;
    return labels.replace(dots, 3,
                          unnamed_axes(static_cast<ptrdiff_t>(rank) + 3 - std::ssize(labels)));
  };
  const size_t arrow = equation.find("->");
  const std::string inputs = equation.substr(0, arrow) + ",";
  std::vector<Labelled> operands;
  size_t start = 0;
  for (const Value value : c.tensors("tensors")) {
    if (!value) fail("one of its operands is None");
    const size_t comma = inputs.find(',', start);
    if (comma == std::string::npos) fail("its equation does not fit its operands");
    operands.push_back({value, spelled_out(inputs.substr(start, comma - start), value.rank())});
    start = comma + 1;
  }
  std::string output = arrow == std::string::npos ? "..." : equation.substr(arrow + 2);
  for (char label = 'A'; arrow == std::string::npos && label <= 'z'; ++label) {
    if (std::ranges::count(inputs, label) == 1) output += label;
  }
  output = spelled_out(output, c.shape().size());
  const auto is_kept = [&](char label) { return contains(output, label); };
  const bool is_view = operands.size() == 1 &&
                       std::ssize(operands[0].labels) == operands[0].value.rank() &&
                       std::ranges::all_of(operands[0].labels, is_kept);
  if (!is_view) return c.give(einsum(c, operands, output));
  c.give_view(*c["tensors"].as<Arguments>()->at(0).as<Tensor>(),
              operands[0].view(output, c.shape()));
}

/// Sums over `a_axes` of `a`, paired with `b_axes` of `b`.
Value tensordot(const Call& c, Value a, Value b, const Shape& a_axes, const Shape& b_axes) {
  Labelled left{a, unnamed_axes(a.rank())}, right{b, unnamed_axes(b.rank(), 64)};
  std::string output = left.labels + right.labels;
  for (size_t i = 0; i < a_axes.size(); ++i) {
    const char label = left.labels.at(wrap_axis(static_value(a_axes[i]), a.rank()));
    char& partner = right.labels.at(wrap_axis(static_value(b_axes.at(i)), b.rank()));
    std::erase(output, label);
    std::erase(output, partner);
    partner = label;
  }
  return einsum(c, {left, right}, output);
}

Value kronecker(const Call& c) {
  const Value b = c.tensor("other");
  const Indices at = axes_of(require_axes(c.shape(), std::max(c.self().rank(), b.rank())));
  const auto factor = [&](Value x, bool is_outer) {
    return reindex(cast(x, c.dtype()), {c.shape(), {mapped(sequence(x.rank()), [&](int axis) {
                                          const int back = x.rank() - axis;
                                          const Expr period = back <= b.rank() ? b.size(-back) : 1;
                                          return is_outer ? at.end()[-back] / period
                                                          : at.end()[-back] % period;
                                        })}});
  };
  return factor(c.self(), true) * factor(b, false);
}

Value matrix_power(const Call& c) {
  const int64_t exponent = c.integer("n");
  if (exponent < 0) unsupported("a negative power needs an inverse");
  const Indices at = axes_of(require_axes(c.shape(), 2));
  if (exponent == 0) return c.formula(equal(at.back(), at.end()[-2]), DType::Bool, c.shape());
  Value result, square = c.self();
  for (int64_t bits = exponent; bits > 0; bits /= 2) {
    if (bits % 2 == 1) result = result ? matmul(c, result, square, c.dtype()) : square;
    square = matmul(c, square, square, c.dtype());
  }
  return result;
}

Value cross(const Call& c, int64_t usual_axis) {
  const Shape& shape = require_axes(c.shape(), 1);
  const int axis = c.axis("dim", static_cast<int>(shape.size()), usual_axis);
  const auto turned = [&](Value x, int by) {
    return reindex(expand(widen(x), shape), shape,
                   [&](Indices at) { return with_size(at, axis, (at[axis] + by) % 3); });
  };
  return turned(c.self(), 1) * turned(c.tensor("other"), 2) -
         turned(c.self(), 2) * turned(c.tensor("other"), 1);
}

void scaled_dot_product(Call& c) {
  if (c.real("dropout_p", 0) != 0) unsupported("attention with dropout is not supported");
  const Shape shape = require_axes(c.shape(), 2);
  const Shape leading(shape.begin(), shape.end() - 2);
  const Expr heads = leading.empty() ? 1 : leading.back();
  const Expr batches =
      leading.empty() ? 1 : element_count(std::span(leading).first(leading.size() - 1));
  const auto per_head = [&](Value x, Expr rows, Expr columns) {
    if (x.rank() > 2 && x.size(-3) != 1 && x.size(-3) != heads) {  // Grouped heads.
      const Expr copies = heads / x.size(-3);
      x = reindex(x, with_size(x.shape(), -3, heads),
                  [&](Indices at) { return with_size(at, -3, at.end()[-3] / copies); });
    }
    Shape whole = leading;
    whole.insert(whole.end(), {rows, columns});
    return reshape(expand(cast(x, c.dtype()), whole), {batches, heads, rows, columns});
  };
  const Expr queries = shape.end()[-2], keys = c.tensor("key").size(-2), width = c.self().size(-1);
  const Value values = c.context.values_for(c.tensor("key"), c.tensor("value"));
  AttentionOperands<Value> in = {per_head(c.self(), queries, width),
                                 per_head(c.tensor("key"), keys, width),
                                 per_head(values, keys, shape.back())};
  if (element_count(shape) * keys == 0) return c.give(c.constant(0, c.dtype()));
  if (Value bias = c.optional_tensor(c.has("attn_bias") ? "attn_bias" : "attn_mask")) {
    Shape scores = leading;
    scores.insert(scores.end(), {queries, keys});
    if (bias.dtype() == DType::Bool)
      bias = where(bias, c.constant(0, widened(c.dtype())), -INFINITY);
    else if (c.context.in_autocast || c.self().dtype() != c.dtype())
      bias = cast(bias, c.dtype());  // Autocast narrows it with the other operands.
    in.bias = reshape(expand(bias, scores), {batches, heads, queries, keys});
  }
  if (c.flag("is_causal")) in.key_end = key_bound(in.q, axes_of(in.q.shape())[2] + 1);
  Attention how{.scale = 1, .tf32 = c.context.tf32_products};
  if (c["scale"].as<double>() != nullptr || (!c.has("scale") && width.is_constant())) {
    how.scale =
        c.real("scale", 1 / std::sqrt(static_cast<double>(std::max<int64_t>(width.hint(), 1))));
  } else {
    const DType wide = widened(c.dtype());
    const Value scale =
        c.has("scale") ? c.operand("scale", wide) : map(Op::Rsqrt, {c.formula(width, wide)});
    in.score_mod = score_leaf(in.q, in.k) * scale;
  }
  const Attended result = attention(how, in);
  c.give(reshape(result.output, shape));
  // Some of PyTorch's kernels pad the log-sum-exp's queries, or keep a unit axis after them.
  if (c.wants_more() && element_count(c.shape()) == result.log_sum_exp.count())
    c.give(reshape(result.log_sum_exp, c.shape()));
}

/// Sequences packed along the first axis of [tokens, heads, width], each with keys of its own.
void packed_attention(Call& c) {
  const Shape shape = c.shape();
  const auto per_head = [&](Call::Name name) {
    const Value x = c.tensor(name);
    if (x.rank() != 3 || shape.size() != 3) fail("its operands must be 3-d");
    return reindex(x, {1, shape[1], x.size(0), x.size(2)}, [&](const Indices& at) {
      return Indices{at[2], at[1] / (shape[1] / x.size(1)), at[3]};
    });
  };
  AttentionOperands<Value> in = {per_head("query"), per_head("key"), per_head("value")};
  in.v = c.context.values_for(in.k, in.v);

  // Each query takes the bounds of the one sequence that holds it.
  const Value query_bounds = c.tensor("cu_seq_q"), key_bounds = c.tensor("cu_seq_k");
  const auto starts = [](Value bounds) { return slice(bounds, 0, 0, bounds.size(0) - 1); };
  const auto ends = [](Value bounds) { return slice(bounds, 0, 1, bounds.size(0) - 1); };
  const Value query = c.formula(axes_of({shape[0]})[0], DType::I32, {shape[0], 1});
  const Value holds = (starts(query_bounds) <= query) & (query < ends(query_bounds));
  const auto own = [&](Value of_each) { return sum(where(holds, of_each, 0)); };
  Value begin = own(starts(key_bounds)), end = own(ends(key_bounds));

  // Windows lie around the diagonal that ends at a sequence's last query and last key.
  const Value diagonal = query + own(ends(key_bounds) - ends(query_bounds));
  const Shape window = c.sizes("window_size", {-1, -1});
  const int64_t left = static_value(window.at(0)),
                right = c.flag("is_causal") ? 0 : static_value(window.at(1));
  if (left >= 0) begin = maximum(begin, cast(diagonal, DType::I64) - left);
  if (right >= 0) end = minimum(end, cast(diagonal, DType::I64) + right + 1);
  in.key_begin = expand(begin, with_size(in.q.shape(), 3, 1));
  in.key_end = expand(end, with_size(in.q.shape(), 3, 1));

  const double usual_scale = 1 / std::sqrt(static_cast<double>(static_value(in.q.size(3))));
  const Attended result = attention({.scale = c.real("scale", usual_scale)}, in);
  c.give(permute(select(result.output, 0, 0), {1, 0, 2}));
  // FlashAttention marks a query that sees no key by +inf.
  const Value log_sum_exp = select(result.log_sum_exp, 0, 0);
  c.give(where(equals(log_sum_exp, -INFINITY), INFINITY, log_sum_exp));
  c.give(c.constant(0, c.dtype(), c.shape()));  // The state of a dropout that it never has.
}

}  // namespace

void add_products(Operators& ops) {
  ops.add("mm bmm mv dot vdot matmul linalg_matmul _int_mm",
          [](Call& c) { return matmul_of(c, 0); });
  ops.add("higher_order.out_dtype", [](Call& c) {
    const auto* inner = c.at(0).as<std::string>();
    if (inner == nullptr || (*inner != "mm" && *inner != "bmm" && *inner != "matmul")) {
      unsupported("only matrix products are supported inside it");
    }
    return matmul_of(c, 2);
  });
  ops.add("addmm baddbmm", [](Call& c) { return accumulate(c, matmul_of(c, 1)); });
  ops.add("addmv", [](Call& c) { return accumulate(c, reshape(matmul_of(c, 1), c.shape())); });
  ops.add("addbmm", [](Call& c) {
    return accumulate(c, reshape(sum(move_axis(matmul_of(c, 1), 0, -1)), c.shape()));
  });
  ops.add("addr", [](Call& c) {
    return accumulate(c, unsqueeze(widen(cast(c.tensor("vec1"), c.dtype())), 1) * c.tensor("vec2"));
  });
  ops.add("linear", linear_layer);
  ops.add("_scaled_mm", scaled_product_by_shape);
  ops.add("_scaled_mm_v2", scaled_product_by_recipe);
  ops.add("bilinear", [](Call& c) {
    const std::string batch = unnamed_axes(c.self().rank() - 1);
    const Value y = einsum(
        c,
        {{c.self(), batch + "i"}, {c.tensor("weight"), "oij"}, {c.tensor("input2"), batch + "j"}},
        batch + "o");
    return c.has("bias") ? y + c.tensor("bias") : y;
  });
  ops.add("outer ger",
          [](Call& c) { return unsqueeze(cast(c.self(), c.dtype()), 1) * c.tensor("vec2"); });
  ops.add("linalg_vecdot", [](Call& c) {
    const Value terms = widen(cast(c.self(), c.dtype())) * cast(c.tensor("y"), c.dtype());
    return sum(merge_last(terms, {c.axis("dim", terms.rank(), -1)}));
  });
  ops.add("inner", [](Call& c) {
    const Value a = c.self(), b = c.tensor("other");
    return a.rank() == 0 || b.rank() == 0 ? a * b : tensordot(c, a, b, {-1}, {-1});
  });
  ops.add("tensordot", [](Call& c) {
    return tensordot(c, c.self(), c.tensor("other"), c.sizes("dims_self"), c.sizes("dims_other"));
  });
  ops.define("einsum", einsum_equation);
  ops.add("linalg_multi_dot chain_matmul", [](Call& c) {
    const std::vector<Value> factors = c.tensors(c.has("matrices") ? "matrices" : "tensors");
    if (factors.empty()) fail("it needs a matrix");
    return std::accumulate(
        factors.begin() + 1, factors.end(), factors.at(0),
        [&](Value a, Value b) { return cast(matmul(c, a, b, c.dtype()), c.dtype()); });
  });
  ops.add("kron", kronecker);
  ops.add("matrix_power linalg_matrix_power", matrix_power);
  ops.add("linalg_cross", [](Call& c) { return cross(c, -1); });
  ops.add("cross", [](Call& c) {
    return cross(c, std::ranges::find(c.shape(), Expr(3)) - c.shape().begin());
  });
  ops.define(
      "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu "
      "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
      "_scaled_dot_product_cudnn_attention",
      scaled_dot_product);
  ops.define("torch_attn._varlen_attn", packed_attention);
}

}  // namespace flyback::import
