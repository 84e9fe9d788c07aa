// Quantization operators. They dissolve into primitives, and round at each step as eager does.
#include <cmath>

#include "base/error.h"
#include "base/util.h"
#include "graph/products.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

// Each of these is one of eager's steps, whose result has exactly its dtype's value.
Value times(Operand a, Operand b) { return pin(a * b); }
Value over(Operand a, Operand b) { return pin(a / b); }
Value plus(Operand a, Operand b) { return pin(a + b); }
Value minus(Operand a, Operand b) { return pin(a - b); }
Value at_least(Value x, double least) { return maximum(x, fill(x.graph(), least, x.dtype())); }

struct Range {
  int64_t low, high;
};

/// The arguments `quant_min` and `quant_max`, which default to all of the dtype.
Range code_range(const Call& c, DType dtype) {
  if (is_float8(dtype)) {
    const auto largest = static_cast<int64_t>(largest_finite(dtype));
    return {c.integer("quant_min", -largest), c.integer("quant_max", largest)};
  }
  if (is_float(dtype)) unsupported("it must quantize to integers or to float8");
  return {c.integer("quant_min", std::get<int64_t>(lowest(dtype))),
          c.integer("quant_max", std::get<int64_t>(highest(dtype)))};
}

Value clamped(const Call& c, Value codes) {
  const auto [low, high] = code_range(c, c.dtype());
  // The same codes, from steps that are far cheaper than those on doubles.
  if (codes.dtype() == DType::F64 && !is_float(c.dtype()) && bytes_of(c.dtype()) < 4)
    codes = cast(codes, DType::I32);
  return clamp(codes, low, high);
}

/// Sees a tensor as blocks that each have one scale: every axis splits into blocks and their
/// insides.
class Blocks {
 public:
  Blocks(Shape shape, const Shape& block) : shape_(std::move(shape)), block_(block) {
    if (block.size() != shape_.size()) fail("its block size does not fit its input");
    for (size_t i = 0; i < block.size(); ++i)
      counts_.push_back(block[i] == shape_[i] ? 1 : shape_[i] / block[i]);
  }

  /// One number for each block, repeated over the tensor.
  Value spread(Value per_block) const {
    if (per_block.count() == 1) return expand(reshape(per_block, {}), shape_);
    return reindex(reshape(per_block, counts_), shape_, [&](const Indices& at) {
      return mapped(sequence(at.size()), [&](int axis) { return at[axis] / block_[axis]; });
    });
  }

  /// A row for each block.
  Value rows(Value x) const {
    Shape shape = counts_;
    shape.push_back(element_count(block_));
    return reindex(x, shape, [&](const Indices& at) {
      const Indices inside = unflatten(at.back(), block_);
      return mapped(sequence(inside.size()),
                    [&](int axis) { return at[axis] * block_[axis] + inside[axis]; });
    });
  }

 private:
  Shape shape_, block_, counts_;
};

Blocks per_token(Value x) { return {x.shape(), with_size(Shape(x.rank(), 1), -1, x.size(-1))}; }
Blocks per_channel(const Call& c, Value x) {
  return {x.shape(), with_size(x.shape(), c.axis("axis", x.rank()), 1)};
}
Blocks per_group(const Call& c, Value x) {
  return {x.shape(), {1, min(c.size("group_size", 128), x.size(1))}};
}

/// `round(x / scale + zero)`, as the per-token and per-group operators have it.
Value quantize_then_round(const Call& c, const Blocks& blocks) {
  const Value scaled = times(c.self(), blocks.spread(over(1.0, c.tensor("scales"))));
  return clamped(c, round(plus(scaled, blocks.spread(c.tensor("zero_points")))));
}

/// `round(x / scale) + zero`, as all others have it.
Value round_then_shift(const Call& c, Value x, Value inverse_scale, Value zero) {
  const Value steps = round(times(x, inverse_scale));
  return clamped(c, zero ? plus(steps, zero) : steps);
}

Value dequantize(const Call& c, const Blocks& blocks) {
  const Value codes =
      c.has("zero_points") ? minus(c.self(), blocks.spread(c.tensor("zero_points"))) : c.self();
  return times(codes, blocks.spread(c.tensor("scales")));
}

/// Chosen parameters come as float64 and int64, but hold narrower values. A product of two float32
/// numbers is exact in float64, so taking it in float32 gives the same result unless that is
/// float64.
Value dequantize_per_token(const Call& c) {
  const Blocks blocks = per_token(c.self());
  const Value scales = c.tensor("scales"), zeros = c.tensor("zero_points");
  const auto is_narrow = [](Value v) {
    return v.is(Op::Cast) && widened(v.operand(0).dtype()) == DType::F32;
  };
  const bool is_code =
      is_narrow(zeros) && zeros.operand(0).is(Op::Round) && zeros.operand(0).operand(0).is(Op::Min);
  if (!is_narrow(scales) || !is_code || bytes_of(c.self().dtype()) > 2 || c.dtype() == DType::F64)
    return dequantize(c, blocks);
  return times(minus(cast(c.self(), DType::F32), blocks.spread(zeros.operand(0))),
               blocks.spread(scales.operand(0)));
}

/// Quantizes and dequantizes. A second result says which elements were in range.
void fake_quantize(Call& c) {
  const Value x = c.self();
  const auto parameter = [&](Call::Name name) {
    const Value given = c.operand(name, DType::F32);
    return (c.has("axis") ? per_channel(c, x) : Blocks(x.shape(), x.shape())).spread(given);
  };
  const Value scale = parameter("scale"), zero = parameter("zero_point");
  const Value steps = times(x, over(1.0, scale));
  const bool is_whole = !c.has("axis") || !is_float(c.tensor("zero_point").dtype());
  const Value codes = is_whole ? plus(round(steps), zero) : round(plus(steps, zero));
  const Value kept = clamp(codes, c.integer("quant_min"), c.integer("quant_max"));
  const Value is_off = equals(reshape(c.operand("fake_quant_enabled", DType::I64, 1), {}), 0);
  c.give(where(is_off, x, times(minus(kept, zero), scale)));
  c.give(is_off | equals(codes, kept));
}

void choose_per_token_asymmetric(Call& c) {
  const Value low = minimum(reduce(c.self(), Combiner::Min), 0),
              high = maximum(reduce(c.self(), Combiner::Max), 0);
  const Value scale = at_least(over(minus(high, low), 255), 0x1p-23);
  const Value from_low = over(low, scale), from_high = over(high, scale);
  const Value zero = where(plus(plus(from_low, -128), plus(from_high, 127)) > 0,
                           minus(-128, from_low), minus(127, from_high));
  c.give(scale);
  c.give(round(clamp(zero, -128, 127)));
}

void choose_affine(Call& c) {
  const Value rows = Blocks(c.self().shape(), c.sizes("block_size")).rows(c.self());
  const auto* target = c["target_dtype"].as<DType>();
  const auto [first, last] = code_range(c, target != nullptr ? *target : DType::F32);
  const Value low = minimum(reduce(rows, Combiner::Min), 0),
              high = maximum(reduce(rows, Combiner::Max), 0);
  const std::string mapping = c.word("mapping_type");
  const auto levels = static_cast<double>(last - first);
  const DType dtype = rows.dtype();
  const double epsilon = c.real("eps", dtype == DType::BF16  ? 0x1p-7
                                       : dtype == DType::F16 ? 0x1p-10
                                                             : 0x1p-23);
  const Value scale =
      at_least(mapping == "ASYMMETRIC"  ? over(minus(high, low), levels)
               : mapping == "SYMMETRIC" ? over(maximum(-low, high), levels / 2)
                                        : maximum(over(low, first), over(high, last)),
               epsilon);
  c.give(reshape(scale, c.shape()));
  c.give(mapping == "ASYMMETRIC"
             ? reshape(clamp(minus(first, round(over(low, scale))), first, last), c.shape())
             : c.constant((first + last + 1) / 2, c.dtype()));
}

/// The 4-bit codes [n, k] of a weight in the tile layout of PyTorch's CUDA kernel: [n / 8, k / 16t,
/// 32 lanes, t / 2] words, each holding a lane's share of two 8 x 16 tiles.
Value codes_from_tiles(Value packed, Expr n, Expr k) {
  const Expr pairs = packed.size(3);
  const Indices at = axes_of({n, k});
  const Expr row = at[0], column = at[1], pair = column / 32;
  const Value word = reindex(
      packed, {{n, k}, {{row / 8, pair / pairs, row % 8 * 4 + column % 8 / 2, pair % pairs}}});
  const Expr nibble = column % 32 / 8 + column % 2 * 4;
  return (word >> iota(packed.graph(), nibble * 4, DType::I32, {n, k})) & 15;
}

Value int4_product(const Call& c) {
  const Value x = c.self(), packed = c.tensor("mat2"), parameters = c.tensor("qScaleAndZeros");
  if (packed.rank() != 4) unsupported("its weight is not in the layout of PyTorch's CUDA kernel");
  const Shape shape = {c.shape().at(1), x.size(1)};
  const auto parameter = [&](int which) {
    return reindex(parameters, shape, [&](const Indices& at) {
      return Indices{at[1] / c.size("qGroupSize"), at[0], which};
    });
  };
  const Value codes = cast(codes_from_tiles(packed, shape[0], shape[1]) - 8, DType::F32);
  return contract(x, cast(codes * parameter(0) + parameter(1), x.dtype()));
}

}  // namespace

void add_quantization(Operators& ops) {
  const auto add = [&](const std::string& name, auto meaning) {
    ops.add("quantized_decomposed." + name, meaning);
  };
  add("quantize_per_token", [](Call& c) { return quantize_then_round(c, per_token(c.self())); });
  add("dequantize_per_token", dequantize_per_token);
  add("quantize_per_channel_group",
      [](Call& c) { return quantize_then_round(c, per_group(c, c.self())); });
  add("dequantize_per_channel_group",
      [](Call& c) { return dequantize(c, per_group(c, c.self())); });
  add("quantize_per_channel", [](Call& c) {
    const Blocks blocks = per_channel(c, c.self());
    return round_then_shift(c, widen(c.self()), blocks.spread(over(1.0, c.tensor("scales"))),
                            blocks.spread(c.tensor("zero_points")));
  });
  add("dequantize_per_channel", [](Call& c) { return dequantize(c, per_channel(c, c.self())); });
  add("quantize_per_tensor", [](Call& c) {
    const Value inverse = cast(1.0 / c.operand("scale", DType::F64), DType::F32);
    return round_then_shift(c, widen(c.self()), inverse, c.operand("zero_point", DType::F32));
  });
  add("dequantize_per_tensor", [](Call& c) {
    const Value steps =
        cast(minus(cast(c.self(), c.dtype()), c.operand("zero_point", c.dtype())), c.dtype());
    return steps * c.operand("scale", widened(c.dtype()));
  });
  ops.define(
      "quantized_decomposed.choose_qparams_per_token_asymmetric "
      "quantized_decomposed._choose_qparams_per_token_asymmetric_impl",
      choose_per_token_asymmetric);
  ops.define("quantized_decomposed.choose_qparams_per_token", [](Call& c) {
    const Value peak = reduce(abs(c.self()), Combiner::Max);
    c.give(over(at_least(peak.dtype() == DType::F16 ? widen(peak) : peak, 1e-5), 127));
    c.give(c.constant(0, c.dtype()));
  });

  ops.define(
      "fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask "
      "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams fake_quantize_per_channel_affine "
      "fake_quantize_per_channel_affine_cachemask",
      fake_quantize);

  ops.define("torchao.choose_qparams_affine", choose_affine);
  ops.add("torchao.quantize_affine", [](Call& c) {
    const Blocks blocks(c.shape(), c.sizes("block_size"));
    const Value zero = c.optional_tensor("zero_point");
    return round_then_shift(c, c.self(), blocks.spread(over(1.0, c.tensor("scale"))),
                            zero && zero.count() != 0 ? blocks.spread(zero) : Value());
  });
  ops.add("torchao.dequantize_affine", [](Call& c) {
    const Blocks blocks(c.shape(), c.sizes("block_size"));
    Value steps = cast(c.self(), c.dtype());
    if (c.has("zero_point"))
      steps = minus(steps, blocks.spread(cast(c.tensor("zero_point"), c.dtype())));
    return times(steps, blocks.spread(c.tensor("scale")));
  });

  ops.add("_weight_int8pack_mm", [](Call& c) {
    return contract(c.self(), cast(c.tensor("mat2"), c.dtype())) * c.tensor("scales");
  });
  ops.add("_weight_int4pack_mm", int4_product);
}

}  // namespace flyback::import
