// Element types.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace flyback {

// clang-format off
enum class DType : uint8_t {
  Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64, E4M3, E5M2
};
// clang-format on

/// What an element type is called in each format that Flyback reads or writes.
struct DTypeTraits {
  DType dtype;
  int bytes;
  std::string_view name;   ///< As in PyTorch and NumPy.
  std::string_view brief;  ///< In printed graphs and generated code.
  std::string_view safetensors;
  int export_code;
  int dlpack_code;
};

std::span<const DTypeTraits> all_dtypes();
inline const DTypeTraits& traits(DType dtype) { return all_dtypes()[static_cast<size_t>(dtype)]; }
inline std::string_view name_of(DType dtype) { return traits(dtype).name; }
inline int bytes_of(DType dtype) { return traits(dtype).bytes; }

/// The type whose `field` is `key`.
template <class Field, class Key>
std::optional<DType> find_dtype(Field DTypeTraits::* field, const Key& key) {
  for (const DTypeTraits& entry : all_dtypes()) {
    if (entry.*field == key) return entry.dtype;
  }
  return std::nullopt;
}

constexpr bool is_float(DType dtype) { return dtype >= DType::F16; }
/// Bool counts as unsigned.
constexpr bool is_unsigned(DType dtype) {
  return dtype <= DType::U8 || dtype == DType::U16 || dtype == DType::U32 || dtype == DType::U64;
}
constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
constexpr bool is_float8(DType dtype) { return dtype >= DType::E4M3; }
/// The type that arithmetic on `dtype` is done in.
constexpr DType widened(DType dtype) {
  return is_half(dtype) || is_float8(dtype) ? DType::F32 : dtype;
}
/// PyTorch's promotion of two tensors of equal standing. It has none for float8, which here yields
/// to any wider float, or for unsigned types above uint8, which here follow NumPy.
DType promote(DType a, DType b);

/// The value of an integer or bool element in host memory. A uint64 keeps its bits.
int64_t read_integer(const void* element, DType dtype);

}  // namespace flyback
