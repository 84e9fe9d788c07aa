#include "import/microscaling.h"

#include "base/error.h"
#include "base/util.h"
#include "graph/indexing.h"
#include "graph/products.h"

namespace flyback::import {

using namespace graph;

namespace {

/// PyTorch's schema has no code for float4, so Flyback's own writer uses one far from the others.
constexpr int kE8M0 = 33, kFloat4Pair = 1000;

/// 2^(byte - 127), or NaN for 255. The smallest is subnormal in float32.
Value from_e8m0(Value bytes) {
  const Value exponent = cast(bytes, DType::I32);
  const Value has_top_mantissa_bit = equals(exponent, 0) | equals(exponent, 255);
  return map(Op::Bitcast, {exponent << 23 | cast(has_top_mantissa_bit, DType::I32) << 22},
             DType::F32);
}

Value from_e2m1_pairs(Value pairs) {
  const Shape shape = with_size(pairs.shape(), 1, pairs.size(1) * 2);
  const Indices at = axes_of(shape);
  const Value bytes = cast(reindex(pairs, {shape, {{at[0], at[1] / 2}}}), DType::I32);
  return e2m1_numbers(bytes >> iota(pairs.graph(), at[1] % 2 * 4, DType::I32, shape) & 15);
}

bool is_one_of(std::string_view name, std::string_view names) {
  return text(" {} ", names).find(text(" {} ", name)) != std::string::npos;
}

}  // namespace

bool is_held_as_bytes(int dtype_code) { return dtype_code == kE8M0 || dtype_code == kFloat4Pair; }

void check_bytes(std::string_view name, std::string_view overload, const std::vector<int>& codes,
                 std::vector<std::pair<std::string, Argument>>& arguments) {
  if (std::ranges::none_of(codes, is_held_as_bytes) || name.starts_with("_scaled_mm") ||
      name.starts_with("sym_") || (name == "view" && overload == "dtype"))
    return;
  const bool has_one_dtype = std::ranges::count(codes, codes[0]) == std::ssize(codes);
  const auto is_zero = [](const auto& argument) {
    const auto& [key, given] = argument;
    return !key.ends_with("value") ||
           (given.template as<Expr>() != nullptr && *given.template as<Expr>() == 0) ||
           (given.template as<double>() != nullptr && *given.template as<double>() == 0);
  };
  if (is_one_of(name, "index index_select gather") ||
      (has_one_dtype && std::ranges::all_of(arguments, is_zero) &&
       is_one_of(name,
                 "view _unsafe_view reshape flatten unflatten squeeze unsqueeze expand permute "
                 "transpose t mT slice select split split_with_sizes as_strided alias detach clone "
                 "contiguous cat stack copy copy_ slice_scatter empty zeros full pad "
                 "constant_pad_nd to _to_copy _assert_tensor_metadata")))
    return;
  if (!is_one_of(name, "to _to_copy prims.convert_element_type") || codes[0] != kE8M0 ||
      is_held_as_bytes(codes.back()))
    unsupported(
        "e8m0 and float4 can only be moved, viewed or given to scaled_mm, and e8m0 widened");
  Argument& self = arguments.at(0).second;
  Layout layout = self.as<Tensor>()->layout();
  layout = {{DType::F32, layout.spec.shape, contiguous_strides(layout.spec.shape)}, 0};
  self = Tensor(from_e8m0(self.as<Tensor>()->read()), layout);
}

Value microscaled(Value codes, Value scales, int64_t block, bool is_swizzled) {
  const Value numbers = codes.dtype() == DType::U8 ? from_e2m1_pairs(codes) : codes;
  const Expr rows = numbers.size(0), blocks = ceil_div(numbers.size(1), block);
  const Expr tiles_k = ceil_div(blocks, 4);
  const Expr wanted = is_swizzled ? ceil_div(rows, 128) * tiles_k * 512 : rows * blocks;
  if (bytes_of(scales.dtype()) != 1 || scales.count().hint() != wanted.hint())
    unsupported("it needs {} scales in e8m0 or e4m3, for blocks of {}", wanted, block);
  // A tile has 128 rows of 4 scales. Rows that are 32 apart lie side by side.
  const Value spread = reindex(flattened(scales), numbers.shape(), [&](const Indices& at) {
    const Expr row = at[0], own = at[1] / block;
    return Indices{is_swizzled ? (row / 128 * tiles_k + own / 4) * 512 + row % 32 * 16 +
                                     row % 128 / 32 * 4 + own % 4
                               : row * blocks + own};
  });
  return cast(numbers, DType::BF16) *
         cast(scales.dtype() == DType::U8 ? from_e8m0(spread) : spread, DType::BF16);
}

}  // namespace flyback::import
