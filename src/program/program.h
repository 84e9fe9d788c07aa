// A compiled model as plain data: kernels, size formulas, and a tree of steps.
#pragma once

#include <map>
#include <variant>

#include "base/file.h"
#include "base/target.h"
#include "symbolic/signature.h"

namespace flyback::program {

/// One kernel. Launches with equal code share it.
///
/// Its argument is one struct: 128 bytes for each of a launch's tensor maps, then 8 for each
/// operand. A CUDA kernel takes it by value. A CPU kernel is `void name(const void*, int64_t task,
/// char* scratch)`.
struct Code {
  std::string name;
  std::string source;  ///< The generated part, for people to read.
  Bytes binary = {};   ///< A shared library or a cubin.
  Bytes ptx = {};      ///< For GPUs newer than the target.
};

/// How many threads a call on the CPU has. Formulas may mention it, as they do a size.
inline Expr cpu_threads() { return Expr::size("cpu_threads", 1, 4096, 1); }

struct Operand {
  enum class Kind : uint8_t {
    Parameter,  ///< Its address, or its element if it is passed by value.
    Output,
    Arena,  ///< At the offset `value`.
    Late,   ///< A temporary of `value` bytes, whose size depends on data.
    Size,
    Errors,  ///< Where a kernel reports a `Fault`.
  };
  Kind kind = Kind::Size;
  int index = 0;
  Expr value = 0;
};

enum class Fault : uint8_t { None, IndexOutOfRange, FailedAssertion, DivisionByZero };

/// Describes a tensor to TMA. Axes run from the innermost.
struct TensorMap {
  Operand base;
  Expr offset = 0;  ///< In bytes, as are the strides.
  int element_bytes = 0;
  Shape sizes = {}, strides = {};
  std::vector<int> box = {};
  int swizzle_bytes = 0;
  bool rounds_to_tf32 = false;
  /// For im2col, along each side of an image: how far the first and the last window's start lie
  /// from its ends, and the distance between windows. `box` is then channels and pixels.
  std::vector<int> lower_corner = {}, upper_corner = {}, steps = {};

  bool is_im2col() const { return !steps.empty(); }
};

/// The operators that one line of one module gave to a kernel.
struct Site {
  std::string module, line, statement;
  std::vector<std::string> ops = {};
  bool is_heavy = false;  ///< One of them is the kernel's GEMM or attention.
};

/// A buffer that a kernel reads or writes. In the arena, `place.index` tells temporaries apart.
struct Access {
  Operand place;
  DType dtype = DType::U8;
  Expr elements = 0;
  bool written = false;
};

/// What a launch is for. No call depends on it.
struct Provenance {
  std::vector<Site> sites;
  std::vector<Access> accesses;
  std::string kind, shape, tile;
  Expr bytes = 0, flops = 0;
  DType arithmetic = DType::F32;  ///< Of the operands of its GEMMs.
  bool tf32 = false;
  bool tuned = false;              ///< Its tile won a timing.
  std::string boundary;            ///< Why it is not part of the kernel before it.
  std::vector<std::string> costs;  ///< What the compiler knows to be slow in it.
};

/// The model before anything was fused. No call depends on it.
struct Outline {
  struct Module {
    std::string path;
    std::string digest;  ///< Of its own arithmetic and types, without those of its children.
  };
  std::vector<Module> modules;
  /// For each parameter its name in the model, or those of the weights that it was packed from.
  std::vector<std::string> parameters;
};

struct Launch {
  int code = 0;
  Expr blocks = 1;  ///< A GPU's blocks, or a CPU's tasks.
  int threads = 1;
  int scratch_bytes = 0;  ///< For each block.
  std::vector<TensorMap> maps = {};
  std::vector<Operand> operands = {};
  Provenance provenance = {};
};

/// The host waits for an element, which becomes the value of `size`.
struct Read {
  Operand source;
  DType dtype = DType::I64;
  Expr size;
  std::string origin;
};

struct Require {
  Expr condition;
  std::string message;
};

struct Step;

/// Chooses by sizes, which may have been read from data.
struct Branch {
  Expr condition;
  std::vector<Step> then, otherwise;
  bool is_variant = false;  ///< Both sides do the same work, with kernels for different sizes.
};

/// Runs its steps `turns` times, or until `stops` holds after them. The size `counter` says how
/// many turns are over, in the loop and after it.
struct Loop {
  Expr counter, turns;
  Expr stops = 0;
  std::vector<Step> steps;
};

struct Step : std::variant<Launch, Read, Require, Branch, Loop> {
  using variant::variant;
};

struct Program {
  Target target;
  Signature signature;
  std::vector<Code> codes;
  Expr arena_bytes = 0;
  std::vector<Step> steps;
  Outline outline = {};

  std::string str() const;
};

/// The variant of the steps that the example's sizes choose.
const std::vector<Step>& typical_steps(const std::vector<Step>& steps);
/// Every launch, on all branches.
std::vector<const Launch*> launches_of(const std::vector<Step>& steps);

bool has_loops(const std::vector<Step>& steps);

/// What a `.fly` file holds. Entry points share the constants and the state that they name alike.
struct Package {
  std::vector<std::pair<std::string, Program>> entries;
  std::map<std::string, Bytes> weights;
  std::map<std::string, Bytes> recipes = {};  ///< The parts of packaging/recipe.h, by their keys.
};

/// Version 2 added loops. A file without any is still written as version 1.
inline constexpr int kFormatVersion = 2;

void write_package(const std::string& path, const Package& package);
/// Checks every checksum. The weights stay mapped, and are not copied.
Package read_package(const std::string& path);
/// The same from a file's content. Its errors say what is wrong with "it".
Package parse_package(const Bytes& file);

}  // namespace flyback::program
