#include "packaging/value_range.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/parallel.h"
#include "base/util.h"

namespace flyback::packaging {
namespace {

using rewrite::ValueRange;

constexpr int64_t kStepBytes = 4 << 20;
/// A longer vector is no index along a GEMM's K.
constexpr int64_t kLongestIndex = 1 << 20;

template <class Element, class Widen>
ValueRange range_of_elements(std::string_view bytes, Widen widen) {
  const auto value_at = [&](size_t index) {
    Element element;
    std::memcpy(&element, bytes.data() + index * sizeof element, sizeof element);
    return widen(element);
  };
  auto low = value_at(0), high = low;
  bool whole = true;
  for (size_t index = 0; index < bytes.size() / sizeof(Element); ++index) {
    const auto value = value_at(index);
    low = std::min(low, value);
    high = std::max(high, value);
    if constexpr (std::is_floating_point_v<decltype(low)>)
      whole = whole && value == std::floor(value);
  }
  return {static_cast<double>(low), static_cast<double>(high), whole};
}

ValueRange range_of(std::string_view bytes, DType dtype) {
  const auto plain = [&]<class T>(T) { return range_of_elements<T>(bytes, [](T x) { return x; }); };
  switch (dtype) {
    case DType::Bool:
    case DType::U8: return plain(uint8_t());
    case DType::I8: return plain(int8_t());
    case DType::U16: return plain(uint16_t());
    case DType::I16: return plain(int16_t());
    case DType::U32: return plain(uint32_t());
    case DType::I32: return plain(int32_t());
    case DType::U64: return plain(uint64_t());
    case DType::I64: return plain(int64_t());
    case DType::F32: return plain(0.0F);
    case DType::F64: return plain(0.0);
    case DType::BF16:
      return range_of_elements<uint16_t>(
          bytes, [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
    default:  // Infinities come out as 65536, which is just as far from any code.
      return range_of_elements<uint16_t>(bytes, [](uint32_t bits) {
        return std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112F;
      });
  }
}

ValueRange bounds_of(const Bytes& elements, DType dtype) {
  std::vector<ValueRange> parts(ceil_div(std::ssize(elements.view), kStepBytes));
  parallel_for(parts.size(), [&](size_t part) {
    const Bytes step = elements.slice(part * kStepBytes, kStepBytes);
    parts[part] = range_of(step.view, dtype);
    release_pages(step);
  });
  ValueRange all = parts.empty() ? ValueRange{0, 0, true} : parts[0];
  for (const ValueRange& part : parts)
    all = {std::min(all.low, part.low), std::max(all.high, part.high), all.whole && part.whole};
  return all;
}

bool is_e2m1(std::string_view bytes, DType dtype) {
  constexpr std::array<double, 8> kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const int size = bytes_of(dtype);
  return std::ssize(bytes) == 16 * size && std::ranges::all_of(sequence(16), [&](int code) {
           return range_of(bytes.substr(code * size, size), dtype).low ==
                  kMagnitudes[code % 8] * (code < 8 ? 1 : -1);
         });
}

}  // namespace

ValueRange value_range(const Bytes& elements, const TensorSpec& spec) {
  ValueRange range = bounds_of(elements, spec.dtype);
  range.is_e2m1 = spec.strides == Shape{1} && is_e2m1(elements.view, spec.dtype);
  if (is_float(spec.dtype) || spec.strides != Shape{1} || spec.shape[0].hint() > kLongestIndex)
    return range;
  std::vector<int64_t> numbers(elements.view.size() / bytes_of(spec.dtype));
  for (size_t i = 0; i < numbers.size(); ++i)
    numbers[i] = read_integer(elements.view.data() + i * bytes_of(spec.dtype), spec.dtype);
  range.is_ascending = std::ranges::is_sorted(numbers);
  std::ranges::sort(numbers);
  const int64_t each = std::ranges::count(numbers, static_cast<int64_t>(range.low));
  range.is_balanced = each > 0 && std::ssize(numbers) % each == 0 &&
                      std::ranges::all_of(sequence(numbers.size()), [&](int i) {
                        return numbers[i] - numbers[0] == i / each;
                      });
  return range;
}

ValueRange loosened(const ValueRange& range) {
  constexpr double kLargest = std::numeric_limits<double>::max();
  if (!std::isfinite(range.high - range.low)) return {-kLargest, kLargest, false};
  if (range.low == range.high || range.is_balanced || range.is_e2m1) return range;
  if (!range.whole) return {-kLargest, kLargest, false};
  const bool is_4_bit = range.high - range.low < 16;
  for (const auto& [low, high] : {std::pair(0.0, 15.0), {-8, 7}, {-128, 127}, {0, 255}}) {
    if (low <= range.low && range.high <= high && is_4_bit == (high - low < 16))
      return {low, high, true};
  }
  return {range.low, range.high, true};
}

bool is_within(const ValueRange& found, const ValueRange& assumed) {
  if (assumed.is_balanced &&
      (!found.is_balanced || found.low != assumed.low || found.high != assumed.high))
    return false;
  const bool is_bounded = assumed.high < std::numeric_limits<double>::max();
  return (!is_bounded || (assumed.low <= found.low && found.high <= assumed.high)) &&
         (found.whole || !assumed.whole) && (found.is_ascending || !assumed.is_ascending) &&
         (found.is_e2m1 || !assumed.is_e2m1);
}

}  // namespace flyback::packaging
