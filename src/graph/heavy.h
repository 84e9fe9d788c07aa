// The descriptors of the two heavy primitives, and their operands by name.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "base/dtype.h"
#include "symbolic/shape.h"

namespace flyback::graph {

/// A bit for each member of an operand struct that a node has. It lists those in their order.
using Given = uint16_t;

/// `T` is a value of the graph or a scalar of the loops. A null one is absent.
template <class T>
struct GemmOperands {
  T a{};  ///< [batch, M, K]
  T b{};  ///< [batch, N, K], in `Contraction::b_format`.
  /// [batch, N / block.n, K / block.k] each. Absent ones stand for 0, 1 and 0.
  T zero_points{}, scales{}, offsets{};
  /// Integers [batch, M, 1], in steps of `KRanges::step`. No range is empty.
  T k_begin{}, k_end{};
  /// Integers [groups], ascending. A and the result then have one batch, and B one for each group,
  /// which meets the rows from the last group's end to its own. Rows past the last give zeros.
  T group_ends{};
  T table{};  ///< [1, 1, 16]: the numbers that `Codes::Table` and `E2M1` pick from.
  /// Float32 [batch, M, K / block.k], by which a float8 A is multiplied.
  T a_scales{};

  auto members() {
    return std::array{&a,       &b,     &zero_points, &scales, &offsets,
                      &k_begin, &k_end, &group_ends,  &table,  &a_scales};
  }
};

template <class T>
struct AttentionOperands {
  T q{};  ///< [batch, heads, queries, head width]
  T k{};  ///< [batch, heads, keys, head width]
  T v{};  ///< [batch, heads, keys, value width]
  /// Float32 [batch, heads, queries, keys]: an elementwise expression of the `Score` leaf.
  T score_mod{};
  T bias{};  ///< [batch, heads, queries, keys]
  /// Integers [batch, heads, queries, 1]. A query sees only the keys in [key_begin, key_end). The
  /// range may be empty, or reach past the keys.
  T key_begin{}, key_end{};
  /// Bools [batch, heads, queries, 1]. Where it is false, the bias is 0 in all of the query's
  /// range.
  T needs_bias{};

  auto members() {
    return std::array{&q, &k, &v, &score_mod, &bias, &key_begin, &key_end, &needs_bias};
  }
};

template <class Named, class T>
Named by_name(Given given, const std::vector<T>& list) {
  Named named;
  size_t next = 0;
  for (T* member : named.members()) {
    if ((given & 1) != 0) *member = list.at(next++);
    given >>= 1;
  }
  return named;
}

/// The inverse of `by_name`.
template <class T, template <class> class Named>
std::vector<T> as_list(Named<T> named, Given& given) {
  std::vector<T> list;
  given = 0;
  for (Given bit = 1; const T* member : named.members()) {
    if (*member) given |= bit, list.push_back(*member);
    bit <<= 1;
  }
  return list;
}

/// How a GEMM's B holds its numbers. A code stands for `(code - zero_point) * scale + offset`.
struct OperandFormat {
  enum class Codes : uint8_t {
    None,  ///< Plain numbers.
    Int8,
    /// Eight to an int32, each less `base`. From bit 0 up they are codes 0, 2, 4, 6, 1, 3, 5, 7, so
    /// that one mask takes two neighbours into the halves of a register.
    Int4,
    Table,  ///< Places in `GemmOperands::table`, as in NF4 and MXFP4. Eight to an int32, in order.
    E4M3,
    /// Places in a table that is known to hold e2m1's numbers. Of each 32 codes, word i has the
    /// i-th two of each 8, one in each half, with their bits where shifts and masks make floats of
    /// them.
    E2M1,
  };
  /// The elements that share a zero point, a scale and an offset.
  struct Block {
    int64_t n = 1, k = 1;
    bool operator==(const Block&) const = default;
  };

  Codes codes = Codes::None;
  /// Of the numbers that the codes stand for, and of the zero points, scales and offsets.
  DType dtype = DType::F32;
  bool has_wide_scales = false;  ///< They are float32 instead. Then there are no offsets.
  Block block = {};
  int base = 0;
  /// Every zero point is a whole number within 100 of `base`, so half precision can subtract it
  /// from a biased code exactly.
  bool has_small_whole_zero_points = false;

  bool is_quantized() const { return codes != Codes::None; }
  bool has_table() const { return codes == Codes::Table || codes == Codes::E2M1; }
  int codes_per_element() const { return codes == Codes::Int4 || has_table() ? 8 : 1; }
  bool operator==(const OperandFormat&) const = default;
};

/// `k_begin` and `k_end` are the same for each `rows` rows, and count `step`s of K.
struct KRanges {
  int64_t rows, step;
  bool operator==(const KRanges&) const = default;
};

/// Says that A is a convolution's patches (im2col): a view of an image [images, groups * channels,
/// sides...], with a batch for each group and a row for each position. It adds nothing to the
/// meaning of A, which is its index formula.
struct Window {
  /// Tap `t` of position `p` reads `p * stride + t * dilation - padding`.
  struct Axis {
    Expr size = 1, positions = 1, taps = 1;
    Expr stride = 1, dilation = 1, padding = 0, padding_after = 0;
    bool operator==(const Axis&) const = default;
  };

  Expr images, channels;
  std::vector<Axis> axes = {};
  bool is_transposed = false;  ///< Then position `p` of the image reaches that of the result.
  bool channels_last = false;  ///< K runs over taps and within them channels, else the other way.
  /// Only in the loops, and only if it has them: the image's strides and offset in its buffer.
  Shape strides = {};
  Expr offset = 0;

  bool operator==(const Window&) const = default;
};

enum class GemmFamily : uint8_t {
  Tiled,
  Skinny,  ///< For a few rows. It streams B, and decodes it in registers.
  /// For any number of rows, which may be in groups. It also decodes B in registers.
  Streaming,
};

/// `GemmOperands`. Gives `A @ B^T` as [batch, M, N] in the accumulator's dtype, which is float32
/// for a quantized B. A has B's dtype, but two float8 operands may differ, and int8 may meet int4.
struct Contraction {
  OperandFormat b_format = {};
  std::optional<KRanges> k_ranges = {};  ///< Each row sums only over its own range of K.
  std::optional<Window> window = {};
  bool tf32 = false;               ///< Float32 operands may be rounded to TF32.
  bool fast_accumulation = false;  ///< Float8 products may be summed in fewer bits.
  GemmFamily family = GemmFamily::Tiled;
  Given given = 0;

  template <class T>
  GemmOperands<T> named(const std::vector<T>& operands) const {
    return by_name<GemmOperands<T>>(given, operands);
  }
  bool operator==(const Contraction&) const = default;
};

/// A bias below this, such as `finfo.min`, absorbs any score that it is added to.
inline constexpr double kMaskingBias = -0x1p96;

/// `AttentionOperands`. With `s = score_mod(scale * q @ k^T) + bias`, it gives `softmax(s) @ v` as
/// [batch, heads, queries, value width], and `logsumexp(s)` as [batch, heads, queries] in the
/// widened dtype. A query that sees no key gives zeros and -inf.
struct Attention {
  double scale;
  /// A bias below `kMaskingBias` takes the place of the score, even of a NaN, as in `masked_fill`.
  bool bias_replaces = false;
  bool empty_gives_nan = false;  ///< A query that sees no key gives NaN, as a plain softmax does.
  bool tf32 = false;             ///< Float32 operands may be rounded to TF32.
  Given given = 0;

  template <class T>
  AttentionOperands<T> named(const std::vector<T>& operands) const {
    return by_name<AttentionOperands<T>>(given, operands);
  }
  bool operator==(const Attention&) const = default;
};

}  // namespace flyback::graph
