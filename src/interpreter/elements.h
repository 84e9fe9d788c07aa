// Operations on single elements, written plainly and apart from the kernels' own.
#pragma once

#include <functional>
#include <span>

#include "graph/op.h"
#include "program/program.h"

namespace flyback::interpreter {

Number read_element(const void* memory, int64_t offset, DType dtype);
void write_element(void* memory, int64_t offset, DType dtype, const Number& number);
/// What stands in memory that nothing has written. It shows if anything uses it.
Number poison(DType dtype);

/// `from` is the dtype of the last operand. A failed `Assert` sets `fault`.
Number apply(Op op, DType dtype, DType from, std::span<const Number> in, int32_t& fault);
/// `index`, or 0 with a fault if it is not below `extent`. One that `clamps` gives the last
/// instead.
int64_t checked(const Number& index, int64_t extent, bool matters, bool clamps, int32_t& fault);

/// The running results of a scan over a row. `combiner` carries no tuple.
std::vector<Number> scanned(Combiner combiner, DType dtype, std::span<const Number> row);
/// With `ArgMax` and `ArgMin`, the index.
Number reduced(Combiner combiner, DType dtype, std::span<const Number> row);
Number of_rank(int64_t rank, std::vector<Number> row);
/// The positions that put a row of signed integers in stable order.
std::vector<Number> order_of(std::span<const Number> row);
/// The real or the imaginary parts of the first `count` frequencies of a row.
std::vector<Number> fourier_part(bool is_imaginary, DType dtype, std::span<const Number> re,
                                 std::span<const Number> im, int64_t count);
/// Where a binary search over `count` places ends.
int64_t bisected(int64_t count, const std::function<bool(int64_t)>& goes_right);
/// In double precision, or wrapping for integers.
Number dot(DType dtype, std::span<const Number> a, std::span<const Number> b);

}  // namespace flyback::interpreter
