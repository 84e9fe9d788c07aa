#include "base/dtype.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace flyback {

std::span<const DTypeTraits> all_dtypes() {
  static constexpr auto table = std::to_array<DTypeTraits>({
      {DType::Bool, 1, "bool", "bool", "BOOL", 12, 6},
      {DType::U8, 1, "uint8", "u8", "U8", 1, 1},
      {DType::I8, 1, "int8", "i8", "I8", 2, 0},
      {DType::U16, 2, "uint16", "u16", "U16", 28, 1},
      {DType::I16, 2, "int16", "i16", "I16", 3, 0},
      {DType::U32, 4, "uint32", "u32", "U32", 34, 1},
      {DType::I32, 4, "int32", "i32", "I32", 4, 0},
      {DType::U64, 8, "uint64", "u64", "U64", 35, 1},
      {DType::I64, 8, "int64", "i64", "I64", 5, 0},
      {DType::F16, 2, "float16", "f16", "F16", 6, 2},
      {DType::BF16, 2, "bfloat16", "bf16", "BF16", 13, 4},
      {DType::F32, 4, "float32", "f32", "F32", 7, 2},
      {DType::F64, 8, "float64", "f64", "F64", 8, 2},
      {DType::E4M3, 1, "float8_e4m3fn", "e4m3", "F8_E4M3", 29, 10},
      {DType::E5M2, 1, "float8_e5m2", "e5m2", "F8_E5M2", 30, 12},
  });
  return table;
}

DType promote(DType a, DType b) {
  const auto [low, high] = std::minmax(a, b);
  if (!is_float(high) && low != DType::Bool && is_unsigned(low) != is_unsigned(high)) {
    // The signed type must be wider than the unsigned one to hold its values.
    const int bytes = bytes_of(is_unsigned(low) ? low : high);
    if (bytes == bytes_of(high))
      return bytes == 1   ? DType::I16
             : bytes == 2 ? DType::I32
             : bytes == 4 ? DType::I64
                          : DType::F64;
  }
  if (low == DType::F16 && high == DType::BF16) return DType::F32;
  if (low == DType::E4M3 && high == DType::E5M2) return DType::F16;
  return is_float8(high) && is_float(low) ? low : high;
}

int64_t read_integer(const void* element, DType dtype) {
  switch (dtype) {
    case DType::Bool:
    case DType::U8: return *static_cast<const uint8_t*>(element);
    case DType::I8: return *static_cast<const int8_t*>(element);
    case DType::U16: return *static_cast<const uint16_t*>(element);
    case DType::I16: return *static_cast<const int16_t*>(element);
    case DType::U32: return *static_cast<const uint32_t*>(element);
    case DType::I32: return *static_cast<const int32_t*>(element);
    case DType::U64:
    case DType::I64: return *static_cast<const int64_t*>(element);
    default: fail("expected an integer, but got {}", dtype);
  }
}

}  // namespace flyback
