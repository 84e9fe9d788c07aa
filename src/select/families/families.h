// The kernel families of the heavy primitives. Each answers one query: given a problem in plain
// numbers, the configurations that can run it and their shared memory, or why there are none.
//
// `select` asks to choose a family, `schedule` to learn what a prologue may hold, and `codegen` to
// instantiate the templates, each of which asserts that it takes the shared memory said here.
#pragma once

#include "base/error.h"
#include "base/target.h"
#include "graph/graph.h"

namespace flyback::select {

template <class Config>
struct Offer {
  Config config;
  int64_t shared_bytes;
  double seconds;  ///< As the family's model estimates it, at the hints.
};

template <class Config>
struct Support {
  Refusal refusal = {};
  std::vector<Offer<Config>> offers = {};
};

/// The most rows of a skinny GEMM.
inline constexpr int kSkinnyRows = 16;
/// With an N or a K below this, as in a depthwise convolution, tiles are mostly padding.
inline constexpr int64_t kLeastGemmExtent = 4;
/// About how much of B a skinny GEMM has in flight on each multiprocessor before it starts.
inline constexpr int64_t kSkinnyBytesInFlight = 128 << 10;

/// How threads bring an operand into shared memory.
enum class OperandPath : uint8_t {
  Copy,            ///< K-major, by `cp.async`.
  TransposedCopy,  ///< M- or N-major, by `cp.async`, for `ldmatrix.trans`.
  Gather,          ///< Through registers, by any loads and arithmetic.
};

struct GemmProblem {
  /// `few_rows` is a formula that is known to stay within `kSkinnyRows`, or 0.
  static GemmProblem of(const graph::Contraction& how,
                        const graph::GemmOperands<graph::Value>& operands, Expr few_rows);

  graph::Contraction how;
  DType a_dtype;
  Expr batches = 1, m = 1, n = 0, k = 1;
  int64_t most_m = 1;
  bool has_offsets = false, has_a_scales = false;
  bool b_is_looked_up = false;  ///< Data picks each batch's B, as a router picks an expert.
  Expr groups = 0;              ///< Of rows, each with a B of its own, or 0.
  OperandPath a_path = OperandPath::Copy, b_path = OperandPath::Copy;

  // Only a scheduled kernel knows the rest.
  bool b_is_constant = false;  ///< No kernel writes it, so it may be loaded before the PDL wait.
  bool b_has_guard = false;    ///< Some of its elements are padding, and have no address.
  bool a_fits_tma = false, b_fits_tma = false;  ///< In the boxes of the family that is asked.
  int64_t prologue_width = 0;  ///< The length of a thread's runs in the prologue, or 0 without one.

  bool has_prologue() const { return prologue_width > 0; }
  bool uses_tensor_cores() const {
    return is_half(a_dtype) || a_dtype == DType::I8 || a_dtype == DType::E4M3 || how.tf32;
  }
  /// Whether all rows of a tile of this height have the same range of K.
  bool allows_tile_m(int64_t rows) const { return !how.k_ranges || how.k_ranges->rows % rows == 0; }
  /// The fewest rows of A that a block of its family takes.
  int64_t least_block_m() const;
};

struct AttentionProblem {
  static AttentionProblem of(const graph::Node& attention);

  DType dtype, kv_dtype;
  Expr batches, queries, keys;  ///< A batch is one head.
  Expr head_dim, head_dim_v;

  // Only a scheduled kernel knows the rest.
  bool has_key_ranges = false;
  bool ranges_are_loaded = false;
  bool lengths_may_differ = false;  ///< Data says how many keys each batch has.
  int64_t typical_keys = 0;         ///< How many a query sees, at the hints.
  bool has_work_per_score =
      false;                       ///< A `score_mod`, or a bias that all queries need their own of.
  bool work_follows_keys = false;  ///< That work depends on the key's position.
  int64_t loads_per_score = 0;     ///< Of that work, those that differ from key to key.
  bool v_is_in_k = false;          ///< V is the first columns of K, as in MLA.
  bool fits_tma = false;
  /// Of an element of a dense bias or mask that TMA can load, or 0.
  int64_t score_input_bytes = 0;
  bool score_input_is_optional = false;  ///< It is a mask that most tiles need not read.
  int64_t score_input_period = 0;        ///< Or instead of one that repeats, after so many keys.
};

// What the stages before `codegen` ask, for either kind of device.

Refusal skinny_refusal(const GemmProblem& problem, const Target& target);
Refusal streaming_refusal(const GemmProblem& problem, const Target& target);
/// Why no family takes its rows in groups, as they lie.
Refusal groups_refusal(const GemmProblem& problem, const Target& target);
Refusal attention_refusal(const AttentionProblem& problem, const Target& target);
/// Why the GEMM's family cannot make A in a prologue, and hold it.
Refusal prologue_refusal(const GemmProblem& problem, const Target& target);

}  // namespace flyback::select
