// Groups loop nests into kernels, and gives each temporary its place in memory.
#pragma once

#include "base/target.h"
#include "loops/module.h"
#include "schedule/boundaries.h"
#include "select/families/families.h"

namespace flyback::schedule {

using loops::BufferId;
using loops::Scalar;
using loops::Store;

enum class Kind : uint8_t {
  Rows,  ///< Elementwise work, and any reductions along the columns.
  Scan,
  Scatter,  ///< Its columns run in order.
  Rank,
  Order,
  Search,    ///< A binary search for each row, and elementwise work on its result.
  Segments,  ///< The same with a segmented reduction.
  Fourier,   ///< A transform of each row, and elementwise work on its columns.
  Contraction,
  Attention,
  Host,
};

std::string_view name_of(Kind kind);

/// Below this many elements a kernel costs little but its launch, so any company is a gain.
inline constexpr int64_t kLaunchBoundElements = 1 << 16;
/// Row kernels that need not share a launch do so up to this `scalar_count`. More take longer than
/// their launches would.
inline constexpr size_t kMostMergedScalars = 160;

/// Stores for each batch, row and column.
struct Part {
  Expr columns = 1;
  std::vector<Store> stores = {};
};

/// The weights of a later kernel, of which one piece in `every` is to be fetched into the cache.
struct ReadAhead {
  std::vector<BufferId> buffers = {};
  int64_t every = 1;
};

/// Loops that run as one launch. Its scalars are written in `loops::Coordinate`s.
struct Kernel {
  Kind kind = Kind::Rows;
  Expr batches = 1, rows = 1;
  /// A GEMM may have several, side by side, which share its A.
  std::vector<Part> parts = {};
  /// The stores of a `Rows` kernel that a GEMM runs first, to make its A. The first is A itself.
  /// Those to `Nowhere` stay on the chip.
  std::vector<Store> prologue = {};
  ReadAhead reads_ahead = {};
  /// Sizes that stand in its addresses for these formulas, so that its code does not hold them.
  std::vector<std::pair<Expr, Expr>> starts = {};
  loops::HostStep host = {};
  Expr condition = 1;
  std::vector<OriginRef> origins = {};
  Boundaries boundaries = {};

  std::vector<Store> all_stores() const;
  /// Takes over what the other remembers, once its stores have moved here.
  void inherit(const Kernel& other);
};

size_t scalar_count(const loops::Module& module, const Part& part);
/// The heavy scalars that a part's stores use.
std::vector<Scalar> heavy_scalars(const loops::Module& module, const Part& part);
/// The first of them, in a GEMM or attention kernel.
Scalar first_heavy(const loops::Module& module, const Kernel& kernel);
/// How many elements of a GEMM's B hold one column.
Expr stored_k(Scalar gemm);
bool is_skinny(const loops::Module& module, const Kernel& kernel);
/// A GEMM kernel as its family sees it.
select::GemmProblem gemm_problem(const loops::Module& module, const Kernel& kernel);

/// Two GEMMs can share a kernel if they have one A, and Bs that are read in the same way.
Refusal sharing_refusal(const loops::Module& module, const Kernel& a, const Kernel& b);
/// Whether the two must keep their order, since one writes what the other touches.
bool depend(const loops::Module& module, const Kernel& a, const Kernel& b);

struct Memory {
  Expr arena_bytes = 0;
  /// For each temporary in the arena. The others have sizes that depend on data.
  std::unordered_map<BufferId, Expr> offsets;
};

struct Schedule {
  loops::Module module;  ///< Its nests have moved into the kernels.
  std::vector<Kernel> kernels;
  Memory memory;

  std::string str() const;
};

struct Options {
  Target target;
  bool reuse_memory = true;
  /// Then launches cost nothing, and unrelated work stays apart so that layers share their code.
  bool runs_once = false;
};

Schedule schedule(loops::Module module, const Options& options);

// Its steps, in order.

/// Brings the host's reads together as far as they allow, so that they share their waits.
void gather_reads(loops::Module& module);
/// Drops each copy whose source may simply become its destination. This makes writes in place.
void elide_copies(loops::Module& module);
/// Drops the nests whose results nothing reads, and groups the others greedily.
std::vector<Kernel> fuse(loops::Module& module, const Options& options);
/// Puts GEMMs that share their A side by side, as Q, K and V.
void merge_gemms(loops::Module& module, std::vector<Kernel>& kernels, const Target& target);
/// Moves a row kernel into the GEMM that it feeds, where repeating it costs less than a launch.
void fuse_prologues(loops::Module& module, std::vector<Kernel>& kernels, const Target& target);
/// Horizontal fusion: row kernels that cost little but their launch share one, whatever their
/// numbers of rows. One that only checks a value joins any row kernel that follows it.
void join_small_kernels(loops::Module& module, std::vector<Kernel>& kernels, const Target& target);
/// A small skinny GEMM has all its weights in flight before it starts, and would leave memory idle.
/// This lets it prefetch about as much of the next one's into L2.
void read_ahead(loops::Module& module, std::vector<Kernel>& kernels, const Target& target);
/// Where many kernels each take another slice of one buffer, as in a long `cat`, the slices' starts
/// become arguments. Then the kernels share their code.
void lift_starts(loops::Module& module, std::vector<Kernel>& kernels, const Target& target);
/// Lets temporaries whose lifetimes do not overlap share memory.
Memory plan_memory(const loops::Module& module, const std::vector<Kernel>& kernels, bool reuse);

}  // namespace flyback::schedule
